/* The native half of Classifier.java. */
#include <jni.h>

#include "net.h"

#define NATIVE(type, method) JNIEXPORT type JNICALL Java_example_bitmill_Classifier_##method

/* Lends the model OpenMP's threads. Any pool will do: on iOS it would be dispatch_apply_f. */
static void parallel(void *pool, void (*task)(void *, size_t), void *job, size_t count) {
    (void)pool;
#pragma omp parallel for num_threads(count)
    for (size_t k = 0; k < count; k++)
        task(job, k);
}

NATIVE(jint, workspaceBytes)(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    return NET_IMAGE_WORKSPACE_BYTES;
}

NATIVE(jint, outputSize)(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    return NET_OUTPUT_SIZE;
}

NATIVE(jint, run)(JNIEnv *env, jclass owner, jobject rgba, jint width, jint height, jint stride,
                  jint degrees, jobject scores, jobject workspace, jint threads) {
    (void)owner;
    if (stride < 0 ||
        (*env)->GetDirectBufferCapacity(env, rgba) < (height - 1LL) * stride + 4LL * width)
        return NET_BAD_IMAGE;
    net_image image = {(*env)->GetDirectBufferAddress(env, rgba), width, height, (size_t)stride,
                       NET_RGBA, degrees / 90};
    net_threads lent = {threads > 0 ? (size_t)threads : 1, parallel, NULL};
    return net_run_image(&image, (*env)->GetDirectBufferAddress(env, scores),
                         (*env)->GetDirectBufferAddress(env, workspace), &lent);
}
