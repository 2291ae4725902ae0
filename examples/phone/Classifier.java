package example.bitmill;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** Scores a camera's frames with the model that CMakeLists.txt exports. */
public final class Classifier {
    static {
        System.loadLibrary("classifier");
    }

    private static final int UNSUPPORTED = 2;

    private final ByteBuffer workspace = ByteBuffer.allocateDirect(workspaceBytes());
    private final ByteBuffer scores =
            ByteBuffer.allocateDirect(4 * outputSize()).order(ByteOrder.nativeOrder());
    private final int threads;

    public Classifier(int threads) {
        this.threads = threads;
    }

    /**
     * The model's output for an RGBA frame in a direct buffer.
     *
     * <p>With CameraX's OUTPUT_IMAGE_FORMAT_RGBA_8888, the buffer and the stride are those of the
     * frame's first plane, and the degrees are its getImageInfo().getRotationDegrees().
     */
    public synchronized float[] score(ByteBuffer rgba, int width, int height, int stride, int degrees) {
        int status = run(rgba, width, height, stride, degrees, scores, workspace, threads);
        if (status == UNSUPPORTED) {
            throw new UnsupportedOperationException("the model was exported for a newer processor");
        }
        if (status != 0) {
            throw new IllegalArgumentException("the buffer is not direct, or is not of that size");
        }
        float[] result = new float[outputSize()];
        scores.asFloatBuffer().get(result);
        return result;
    }

    private static native int workspaceBytes();

    private static native int outputSize();

    private static native int run(
            ByteBuffer rgba, int width, int height, int stride, int degrees,
            ByteBuffer scores, ByteBuffer workspace, int threads);
}
