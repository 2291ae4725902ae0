/* Classify one image with an exported model, on a device with no Python.

       bitmill export pretrained:lenet5-tbn --to aarch64-linux -o net.o
       aarch64-linux-gnu-gcc -O2 -I. examples/classify.c net.o -o classify
       ./classify < digit.pgm

   The image is a binary PGM (grey) or PPM (colour) file with 8-bit pixels and no comments, of the
   size that the model takes. The model is channels-first and knows its preprocessing, as one that
   `bitmill train` made from images does. */
#include <stdio.h>

#include "net.h"

static float input[NET_INPUT_SIZE], output[NET_OUTPUT_SIZE];
static unsigned char workspace[NET_WORKSPACE_BYTES];

static int fail(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    return 2;
}

int main(void) {
    static const double mean[] = NET_MEAN, std[] = NET_STD;
    char kind;
    int width, height, white;
    if (scanf("P%c %4d %4d %5d%*c", &kind, &width, &height, &white) != 4 ||
        (kind != '5' && kind != '6') || width < 1 || height < 1 || white != 255)
        return fail("the input is not a binary 8-bit PGM or PPM image");
    int colours = kind == '6' ? 3 : 1, area = width * height;
    if (colours * area != NET_INPUT_SIZE)
        return fail("the image's size or colours are not the model's: see net.h");

    for (int position = 0; position < area; position++)
        for (int colour = 0; colour < colours; colour++) {
            int pixel = getchar(), k = colour % (int)(sizeof mean / sizeof *mean);
            if (pixel == EOF)
                return fail("the image ends early");
            input[colour * area + position] = (float)((pixel * NET_PIXEL_SCALE - mean[k]) / std[k]);
        }

    if (net_run(input, output, 1, workspace) != 0)
        return fail("the input is not finite");

    int best = 0;
    for (int k = 1; k < NET_OUTPUT_SIZE; k++)
        if (output[k] > output[best])
            best = k;
    printf("class %d, score %.9g", best, output[best]);
#ifdef NET_CLASSES
    static const char *const classes[] = NET_CLASSES;
    printf(": %s", classes[best]);
#endif
    putchar('\n');
    return 0;
}
