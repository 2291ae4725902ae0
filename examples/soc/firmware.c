/* Firmware for peripheral.v. It needs only the header that `bitmill compile` writes.
 * It reads float32 samples from standard input, and writes the network's outputs likewise. */
#include <stdio.h>

#include "bitmill_model.h"

#if BITMILL_BUS_BITS != 32 || BITMILL_MEMORY_BYTES
#error "peripheral.v needs a core with 32-bit streams and no external memory"
#endif

enum { STREAM = 0x40, FLAGS = 0x44, HAS_ROOM = 1, HAS_OUTPUT = 2, BATCHES = 2 };

/* On a real processor these are a volatile load and store, at the peripheral's base address. */
uint32_t peek(void *base, uint32_t address);
void poke(void *base, uint32_t address, uint32_t value);

static size_t send_words(void *base, const bitmill_word *words, size_t count) {
  size_t sent = 0;
  while (sent < count && peek(base, FLAGS) & HAS_ROOM) poke(base, STREAM, words[sent++]);
  return sent;
}

static size_t receive_words(void *base, bitmill_word *words, size_t count) {
  size_t received = 0;
  while (received < count && peek(base, FLAGS) & HAS_OUTPUT) words[received++] = peek(base, STREAM);
  return received;
}

int firmware(void *base) {
  static float samples[BATCHES * BITMILL_BATCH][BITMILL_INPUT_SIZE];
  static float results[BATCHES * BITMILL_BATCH][BITMILL_OUTPUT_SIZE];
  static bitmill_word input[BATCHES * BITMILL_INPUT_WORDS], output[BATCHES * BITMILL_OUTPUT_WORDS];
  const bitmill_bus bus = {base, peek, poke, send_words, receive_words, 10000000};
  size_t count;
  while ((count = fread(samples, sizeof *samples, BATCHES * BITMILL_BATCH, stdin))) {
    bitmill_pack((const float *)samples, count, input);
    bitmill_error error = bitmill_run(&bus, input, output, bitmill_batches(count));
    if (error) return error;
    bitmill_unpack(output, count, (float *)results);
    fwrite(results, sizeof *results, count, stdout);
  }
  return 0;
}
