// Trains a step that acdc wrote, with the NuGet package Microsoft.ML.OnnxRuntime.
//
//   acdc rewrite samples/xor.onnxtxt --grad logits --loss cross-entropy --optimizer adam --lr 0.05 -o step.onnx

using System;
using System.Collections.Generic;
using System.Linq;
using Microsoft.ML.OnnxRuntime;

using var init = new InferenceSession("step.init.onnx");
using var step = new InferenceSession("step.onnx");
using var options = new RunOptions();
using var x = OrtValue.CreateTensorValueFromMemory(
    new float[] { 0, 0, 0, 1, 1, 0, 1, 1 }, new long[] { 4, 2 });
using var target = OrtValue.CreateTensorValueFromMemory(new long[] { 0, 1, 1, 0 }, new long[] { 4 });

var variables = init.OutputNames;
var wanted = variables.Select(name => name + ".next").Append("loss").ToList();
var feeds = new Dictionary<string, OrtValue> { ["x"] = x, ["target"] = target };
var state = init.Run(options, new Dictionary<string, OrtValue>(), variables);
for (var i = 0; i < 50; i++)
{
    for (var v = 0; v < variables.Count; v++) feeds[variables[v]] = state[v];
    var next = step.Run(options, feeds, wanted);
    state.Dispose(); // only now, since the run read the state from it
    state = next;
    Console.WriteLine(state[variables.Count].GetTensorDataAsSpan<float>()[0]);
}
state.Dispose();
