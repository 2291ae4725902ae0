package example.bitmill;

import java.awt.color.ColorSpace;
import java.awt.image.BufferedImage;
import java.awt.image.ColorModel;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import javax.imageio.ImageIO;

/** Stands in for the app on a desktop: prints the scores of an image file. */
public final class Main {
    public static void main(String[] arguments) throws IOException {
        BufferedImage image = ImageIO.read(new File(arguments[0]));
        int width = image.getWidth(), height = image.getHeight();
        ByteBuffer rgba = ByteBuffer.allocateDirect(4 * width * height);
        for (int argb : pixels(image)) {
            rgba.putInt(Integer.rotateLeft(argb, 8));
        }
        Classifier classifier = new Classifier(Runtime.getRuntime().availableProcessors());
        System.out.println(Arrays.toString(classifier.score(rgba, width, height, 4 * width, 0)));
    }

    private static int[] pixels(BufferedImage image) {
        int width = image.getWidth(), height = image.getHeight();
        ColorModel colors = image.getColorModel();
        if (colors.getColorSpace().getType() != ColorSpace.TYPE_GRAY) {
            return image.getRGB(0, 0, width, height, null, 0, width);
        }
        // getRGB would take grey levels for linear light, and brighten them.
        int[] levels = image.getRaster().getSamples(0, 0, width, height, 0, (int[]) null);
        int white = (1 << colors.getComponentSize(0)) - 1;
        return Arrays.stream(levels)
            .map(level -> 0xFF000000 | (level * 255 + white / 2) / white * 0x010101)
            .toArray();
    }
}
