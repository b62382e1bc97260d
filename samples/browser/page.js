// Trains for one epoch on what prepare.py wrote, and draws the loss.
import { Trainer } from "./trainer.js";

const say = (id, text) => (document.getElementById(id).textContent = text);
export const losses = [];
export let trainer;

function draw(steps) {
  const highest = Math.max(...losses);
  const points = losses.map((loss, i) => [50 + (600 * (i + 1)) / steps, 290 - (280 * loss) / highest]);
  document.getElementById("curve").setAttribute("points", points.join(" "));
  say("highest", highest.toFixed(2));
  say("steps", steps);
}

async function train(backend, batches) {
  losses.length = 0;
  trainer = await Trainer.create("model/step", backend);
  for (const batch of batches) {
    losses.push(await trainer.step(batch));
    draw(batches.length);
    say("status", `Step ${losses.length}: loss ${losses.at(-1).toFixed(4)}`);
    await new Promise(setTimeout); // wasm would not let the page paint
  }
  say("status", `Done. The loss went from ${losses[0].toFixed(4)} to ${losses.at(-1).toFixed(4)}.`);
}

async function main() {
  const response = await fetch("model/batches.json");
  if (!response.ok) throw new Error("there is no model yet. Run prepare.py.");
  const batches = await response.json();
  try {
    say("backend", "On WebGPU.");
    await train("webgpu", batches);
  } catch (error) {
    say("backend", `On wasm, since WebGPU failed: ${error.message ?? error}`);
    await train("wasm", batches);
  }
}

main().catch((error) => say("status", `Failed: ${error.message ?? error}`));
