/* Classify one image with an exported model, on a device with no Python.

       bitmill export pretrained:lenet5-tbn --to aarch64-linux -o net.o
       aarch64-linux-gnu-gcc -O2 -I. examples/classify.c net.o -o classify
       ./classify < digit.pgm

   The image is a binary PGM (grey) or PPM (colour) file of any size, with 8-bit pixels and no
   comments. The model knows its preprocessing, as one that `bitmill train` made from images does. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static float output[NET_OUTPUT_SIZE];
static unsigned char workspace[NET_IMAGE_WORKSPACE_BYTES];

static int fail(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    return 2;
}

int main(void) {
    char kind;
    int width, height, white;
    if (scanf("P%c %4d %4d %5d%*c", &kind, &width, &height, &white) != 4 ||
        (kind != '5' && kind != '6') || width < 1 || height < 1 || white != 255)
        return fail("the input is not a binary 8-bit PGM or PPM image");
    size_t stride = (size_t)width * (kind == '6' ? 3 : 1);
    unsigned char *pixels = malloc(stride * height);
    if (!pixels || fread(pixels, stride, height, stdin) != (size_t)height)
        return fail("the image ends early, or is too large");

    net_image image = {pixels, width, height, stride, kind == '6' ? NET_RGB : NET_GREY, 0};
    int status = net_run_image(&image, output, workspace, NULL);
    free(pixels);
    if (status == NET_UNSUPPORTED)
        return fail("the model was exported for a newer processor: see net.h");
    if (status != NET_OK)
        return fail("the image is too large for the model");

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
