// Trains a step that acdc wrote, with the Maven artifact com.microsoft.onnxruntime:onnxruntime.
//
//   acdc rewrite samples/xor.onnxtxt --grad logits --loss cross-entropy --optimizer adam --lr 0.05 -o step.onnx
//   java -cp onnxruntime.jar samples/java/Train.java

import ai.onnxruntime.*;
import java.util.*;

public class Train {
    public static void main(String[] args) throws OrtException {
        var env = OrtEnvironment.getEnvironment();
        try (var init = env.createSession("step.init.onnx");
             var step = env.createSession("step.onnx");
             var x = OnnxTensor.createTensor(env, new float[][] {{0, 0}, {0, 1}, {1, 0}, {1, 1}});
             var target = OnnxTensor.createTensor(env, new long[] {0, 1, 1, 0})) {
            var feeds = new HashMap<String, OnnxTensor>(Map.of("x", x, "target", target));
            var state = init.run(new HashMap<String, OnnxTensor>());
            for (int i = 0; i < 50; i++) {
                for (String name : init.getOutputNames()) {
                    feeds.put(name, (OnnxTensor) state.get(i == 0 ? name : name + ".next").get());
                }
                var next = step.run(feeds);
                state.close(); // only now, since the run read the state from it
                state = next;
                System.out.println(state.get("loss").get().getValue());
            }
            state.close();
        }
    }
}
