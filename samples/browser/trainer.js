// Loops a training step that acdc wrote. No part of acdc runs here.
import * as ort from "onnxruntime-web/webgpu";

async function open(url, options) {
  // A model names its data file, if it has one, without the folder.
  const { ok } = await fetch(`${url}.data`, { method: "HEAD" });
  const externalData = ok ? [{ path: `${url.split("/").at(-1)}.data`, data: `${url}.data` }] : [];
  return ort.InferenceSession.create(url, { externalData, ...options });
}

export class Trainer {
  // Opens NAME.onnx and NAME.init.onnx, on "webgpu" or "wasm". It throws if that one cannot be had.
  static async create(name, backend) {
    const init = await open(`${name}.init.onnx`, { executionProviders: ["wasm"] });
    const state = await init.run({});
    await init.release();
    // These outputs stay on the device, where the next step reads them.
    const kept = backend === "webgpu" ? Object.keys(state) : [];
    const preferredOutputLocation = Object.fromEntries(kept.map((v) => [`${v}.next`, "gpu-buffer"]));
    const session = await open(`${name}.onnx`, { executionProviders: [backend], preferredOutputLocation });
    return Object.assign(new Trainer(), { session, state });
  }

  // Takes a {type, data, dims} for each input, and returns the loss.
  async step(batch) {
    const feeds = { ...this.state };
    for (const [name, { type, data, dims }] of Object.entries(batch)) {
      feeds[name] = new ort.Tensor(type, data, dims);
    }
    const variables = Object.keys(this.state);
    const outputs = await this.session.run(feeds, ["loss", ...variables.map((v) => `${v}.next`)]);
    for (const name of variables) {
      this.state[name].dispose(); // the garbage collector does not free the device's memory
      this.state[name] = outputs[`${name}.next`];
    }
    return outputs.loss.data[0];
  }
}
