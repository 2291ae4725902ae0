package example.bitmill;

import java.awt.image.BufferedImage;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import javax.imageio.ImageIO;

/** Stands in for the app on a desktop: prints the scores of an RGB image file. */
public final class Main {
    public static void main(String[] arguments) throws IOException {
        BufferedImage image = ImageIO.read(new File(arguments[0]));
        int width = image.getWidth(), height = image.getHeight();
        ByteBuffer rgba = ByteBuffer.allocateDirect(4 * width * height);
        for (int argb : image.getRGB(0, 0, width, height, null, 0, width)) {
            rgba.putInt(Integer.rotateLeft(argb, 8));
        }
        Classifier classifier = new Classifier(Runtime.getRuntime().availableProcessors());
        System.out.println(Arrays.toString(classifier.score(rgba, width, height, 4 * width, 0)));
    }
}
