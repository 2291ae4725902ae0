/* Firmware for a LiteX SoC with two cores. It says each error code, and then each answer. */
#include <irq.h>

#include "ear_litex.h"
#include "eye_litex.h"
#include "pixels.h"

static eye_word eye_input[COUNT * EYE_INPUT_WORDS], eye_results[COUNT * EYE_OUTPUT_WORDS];
static ear_word ear_input[COUNT * EAR_INPUT_WORDS], ear_results[COUNT * EAR_OUTPUT_WORDS];

#define SAY_ANSWERS(core, CORE, count)                                          \
  for (size_t sample = 0; sample < count; sample++) {                           \
    for (size_t channel = 0; channel < CORE##_OUTPUT_SIZE; channel++)           \
      host_say_write(core##_value(core##_results, 0, sample, channel, 0));      \
    host_say_write(core##_best(core##_results, sample));                        \
  }

int main(void) {
  const eye_bus eye = eye_litex_bus();
  const ear_bus ear = ear_litex_bus();
  irq_setmask(1 << EAR_INTERRUPT);
  eye_pack_pixels(eye_pixels, COUNT, eye_input);
  ear_pack_pixels(ear_pixels, COUNT, ear_input);

  /* Both cores work at once: one until its interrupt, and the other while the processor waits. */
  host_say_write(ear_litex_start(&ear, ear_input, ear_results, ear_batches(COUNT)));
  host_say_write(irq_pending());
  host_say_write(eye_run(&eye, eye_input, eye_results, eye_batches(COUNT)));
  while (!irq_pending()) {}
  host_say_write(ear_litex_finish(&ear));
  host_say_write(irq_pending());
  SAY_ANSWERS(eye, EYE, COUNT)
  SAY_ANSWERS(ear, EAR, COUNT)

  /* A job is cut short with words in its DMA. The next one's answer replaces one in the cache. */
  host_say_write(ear_litex_start(&ear, ear_input, ear_results, 0) != EAR_BAD_COUNT);
  host_say_write(ear_litex_start(&ear, ear_input, ear_results, ear_batches(COUNT)));
  host_say_write(ear_value(ear_results, 0, 0, 0, 0) == 0x7fff);
  host_say_write(ear_run(&ear, ear_input + (COUNT - 1) * EAR_INPUT_WORDS, ear_results, 1));
  SAY_ANSWERS(ear, EAR, 1)
  host_say_write(0x7fffffff);
  for (;;) {}
}
