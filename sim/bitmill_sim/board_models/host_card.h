// The host's network card: it turns datagrams from loopback into frames for the board, and back.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include "board.h"

class HostCard {
  static constexpr size_t IP = 14, UDP = 34, PAYLOAD = 42;
  const Bytes mac{2, 0, 0, 0, 0, 1};
  Bytes ip, board_ip, board_port, board_mac;
  std::map<uint32_t, sockaddr_in> hosts;
  sockaddr_in latest{};

  static Bytes big_endian(uint32_t value, int size) {
    Bytes bytes;
    while (size--) bytes += char(value >> 8 * size);
    return bytes;
  }

  static uint32_t number(const Bytes &bytes, size_t place) {
    return uint8_t(bytes[place]) << 8 | uint8_t(bytes[place + 1]);
  }

  static uint32_t checksum(Bytes bytes) {
    uint32_t sum = 0;
    bytes += char(0);
    for (size_t k = 0; k + 1 < bytes.size(); k += 2) sum += number(bytes, k);
    return 0xFFFF - (sum - 1) % 0xFFFF - 1;
  }

  static Bytes arp(int operation) {
    return big_endian(0x08060001, 4) + big_endian(0x08000604, 4) + big_endian(operation, 2);
  }

 public:
  explicit HostCard(const Settings &settings)
      : ip(big_endian(uint32_t(settings["ip"]) ^ 1, 4)),
        board_ip(big_endian(uint32_t(settings["ip"]), 4)),
        board_port(big_endian(settings["port"], 2)) {}

  Bytes arp_request() const {
    return Bytes(6, char(0xFF)) + mac + arp(1) + mac + ip + Bytes(6, 0) + board_ip;
  }

  void learn(const Bytes &frame) {
    const Bytes sender = frame.substr(6, 6);
    if (frame.substr(0, PAYLOAD) == mac + sender + arp(2) + sender + board_ip + mac + ip)
      board_mac = sender;
  }

  bool knows_board() const { return !board_mac.empty(); }

  ssize_t receive(int socket, char *bytes, size_t room) {
    socklen_t size = sizeof latest;
    ssize_t count = recvfrom(socket, bytes, room, 0, reinterpret_cast<sockaddr *>(&latest), &size);
    if (count >= 0) hosts[ntohs(latest.sin_port)] = latest;
    return count;
  }

  // The frame comes from the same port as the datagram that was received last.
  Bytes wrap(const Bytes &payload) const {
    const Bytes length = big_endian(PAYLOAD - UDP + payload.size(), 2), zero(2, 0);
    Bytes udp = big_endian(ntohs(latest.sin_port), 2) + board_port + length + zero + payload;
    const uint32_t sum = checksum(ip + board_ip + big_endian(17, 2) + length + udp);
    udp.replace(6, 2, big_endian(sum ? sum : 0xFFFF, 2));
    Bytes header = big_endian(0x45000000 + UDP - IP + udp.size(), 4) + big_endian(0x4000, 4) +
                   big_endian(64 << 24 | 17 << 16, 4) + ip + board_ip;
    header.replace(10, 2, big_endian(checksum(header), 2));
    return board_mac + mac + big_endian(0x0800, 2) + header + udp;
  }

  // Gives the port that a frame is for, and then its payload.
  Bytes unwrap(const Bytes &frame) const {
    const size_t length = number(frame, UDP + 4);
    if (frame.substr(0, IP + 1) != mac + board_mac + big_endian(0x080045, 3) ||
        frame.substr(UDP - 8, 10) != board_ip + ip + board_port || frame[IP + 9] != 17)
      fail("the board sent a frame that is no reply to its host");
    if (checksum(frame.substr(IP, UDP - IP)) || number(frame, IP + 2) != UDP - IP + length ||
        UDP + length > frame.size())
      fail("the board sent a datagram with a wrong checksum or length");
    return frame.substr(UDP + 2, 2) + frame.substr(PAYLOAD, length - (PAYLOAD - UDP));
  }

  // A fault may have changed the port, so nothing goes to one that is not a host's.
  void deliver(int socket, const Bytes &unwrapped) const {
    if (auto host = hosts.find(number(unwrapped, 0)); host != hosts.end())
      send(socket, unwrapped.substr(2), host->second);
  }

  void tell(int socket, const Bytes &message) const {
    if (latest.sin_port) send(socket, message, latest);
  }

 private:
  static void send(int socket, const Bytes &bytes, const sockaddr_in &to) {
    sendto(socket, bytes.data(), bytes.size(), 0, reinterpret_cast<const sockaddr *>(&to), sizeof to);
  }
};
