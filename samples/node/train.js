// Trains samples/xor.onnxtxt in JavaScript, on onnxruntime-web. No part of acdc runs here.
//   acdc rewrite samples/xor.onnxtxt --grad logits --loss cross-entropy --optimizer adam --lr 0.05 -o step.onnx
//   npm install --prefix samples/node && node samples/node/train.js
import { existsSync, readFileSync } from "node:fs";
import { basename } from "node:path";
import * as ort from "onnxruntime-web";

function open(file) {
  // onnxruntime-web does not look for a model's data file by itself.
  const beside = [`${file}.data`].filter(existsSync);
  const externalData = beside.map((data) => ({ path: basename(data), data: readFileSync(data) }));
  return ort.InferenceSession.create(readFileSync(file), { externalData });
}
const init = await open("step.init.onnx");
const step = await open("step.onnx");

const batch = {
  x: new ort.Tensor("float32", [0, 0, 0, 1, 1, 0, 1, 1], [4, 2]),
  target: new ort.Tensor("int64", [0n, 1n, 1n, 0n], [4]),
};
const state = await init.run({});
for (let i = 0; i < 50; i++) {
  const outputs = await step.run({ ...batch, ...state });
  for (const name of init.outputNames) state[name] = outputs[`${name}.next`];
  console.log(outputs.loss.data[0]);
}
