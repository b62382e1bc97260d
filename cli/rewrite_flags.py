"""The flags of `acdc rewrite`, by job."""

from acdc.cli import completion, flags, step_flags
from acdc.cli.flags import PATH, choice, option, policy
from acdc.cli.help import Section
from acdc.runtime.adapters import ADAPTERS

_OUTPUT = Section(
    "Choose what is written",
    "acdc rewrite model.onnx --simplify -o simple.onnx",
    [
        option(
            "-o --output OUT",
            "Write to this file, or to this folder if MODEL is a folder or there are several. "
            "Default: NAME.acdc.onnx, or FOLDER.acdc, beside the model.",
            type=PATH,
        ),
        option("--overwrite", "In a folder, also replace files that acdc did not write."),
    ],
)
_RUNTIME = Section(
    "Make a model run somewhere, by naming the runtime",
    "acdc rewrite model.onnx --on tract --shape pixel_values=1,3,224,224",
    [
        option(
            "--on RUNTIME",
            "Run the result on this installed runtime, and repair it until it gives the right "
            f"numbers: {flags.RUNTIMES}.",
            shell_complete=completion.one_of(ADAPTERS),
        ),
        *policy("target"),
        *flags.OTHER_RUNTIME,
        option(
            "--time-limit SECONDS",
            "Give up the search of --on or --runner after this time. Default: 600.",
            type=float,
        ),
        option(
            "--partition",
            "If a node cannot be repaired, write the largest part that runs there as OUT, and the "
            "rest as NAME.before.onnx and NAME.after.onnx for onnxruntime.",
        ),
    ],
)
_LIMITS = Section(
    "Make a model run somewhere, by saying what the runtime lacks",
    "acdc rewrite model.onnx --deny Erf --approximate --opset 13",
    [
        *policy("deny", "allow", "strip"),
        option("--opset N", "Raise or lower the model to exactly this opset.", type=int),
        *policy("max_opset", "max_rank", "types", "static_shapes"),
        *policy("approximate", "assume_finite", "break_qdq", "unpack_weights"),
    ],
)
_SIZES = Section(
    "Set sizes, cut and simplify",
    "acdc rewrite model.onnx --shape batch=1 --outputs boxes,scores",
    [
        *policy("shape"),
        option(
            "--pin NAME=VALUE",
            "Make an input a constant, as in sr=16000, and drop the branches that this rules out.",
            multiple=True,
        ),
        option(
            "--cache-length N",
            "Give a decoder a key-value cache of N tokens, in place of one that grows.",
            type=int,
        ),
        option(
            "--outputs A,B",
            "Make these values the outputs, and drop what they do not need. "
            "`acdc show MODEL --values '*'` lists the names.",
            multiple=True,
        ),
        option("--cut NAME", "Make this value an input, and drop what computed it.", multiple=True),
        *policy("simplify"),
    ],
)
_QUANTIZE = Section(
    "Make it small and fast",
    "acdc rewrite model.onnx --quantize int8 --data photos/",
    [
        option(
            "--quantize TYPE",
            "Quantize the layers that bear it: to int8 for CPUs and NPUs, float16 for GPUs, or "
            "int4 for language models. Integers need about 100 examples as --data.",
            type=choice("float16", "int8", "int4"),
        ),
        option(
            "--max-error X",
            "Allow each output this relative error. Default: 0.1 for int8, 0.01 for float16, and "
            "for int4 0.15, or 0.38 for a vocabulary's logits.",
            type=float,
        ),
    ],
)
_GRADIENTS = Section(
    "Differentiate it",
    "acdc rewrite model.onnx --grad logits --seed argmax --wrt pixel_values",
    [
        option(
            "--grad Y",
            "Add the gradient of the value Y, as an output NAME_grad for each --wrt. The "
            "gradients of several add up.",
            multiple=True,
        ),
        option(
            "--wrt NAME",
            "Differentiate with respect to this value, or to the weights that match this glob. "
            "Default: all weights that Y depends on.",
            multiple=True,
        ),
        option(
            "--seed KIND",
            "Weigh the elements of a Y that is no scalar by the new input Y_grad (input), all "
            "alike (ones), or only each row's largest (argmax).",
            type=choice("input", "ones", "argmax"),
            default="input",
        ),
        option("--stop-gradient NAME", "Let no gradient flow through this value.", multiple=True),
        option(
            "--allow-unused", "Give zeros, and no error, for a --wrt that Y does not depend on."
        ),
        option(
            "--derivative KIND",
            "Compute the gradient, the jacobian, the hessian, or the product of the Jacobian "
            "(jvp) or the Hessian (hvp) with the new inputs NAME_tangent.",
            type=choice("gradient", "jvp", "hvp", "jacobian", "hessian"),
            default="gradient",
        ),
        option("--per-example", "Give each row of the batch its own gradient, on a first axis."),
        option("--split", "Write the backward pass as a second model, NAME.backward.onnx."),
        step_flags.RECOMPUTE,
    ],
)
_LOSS = Section(
    "Differentiate a loss",
    "acdc rewrite model.onnx --grad logits --loss cross-entropy",
    [
        step_flags.loss(
            "Differentiate a loss between Y and the new input `target`, and add it as the output "
            "`loss`: {}."
        ),
        *step_flags.LOSS_SETTINGS,
        option("--soft-targets", "Let `target` hold a probability for each class, not one class."),
        option("--sample-weights", "Add the input `sample_weight`, which weighs each row's loss."),
    ],
)
_STEP = Section(
    "Fine-tune it on a device, with a whole training step as a model",
    "acdc rewrite model.onnx --grad y --loss mse --optimizer adam -o step.onnx",
    [
        step_flags.optimizer(),
        option(
            "--lr X",
            "Set the learning rate. `--lr input` makes it the input `learning_rate`. Default: "
            "the optimizer's own.",
        ),
        *step_flags.OPTIMIZER_SETTINGS,
        step_flags.PRECISION,
        option(
            "--inference", "Also write NAME.inference.onnx, which predicts from the step's weights."
        ),
    ],
)
_LAYERS = Section(
    "Add a head or adapters, or load trained ones",
    "acdc rewrite model.onnx --load adapter/ -o merged.onnx",
    [
        option("--head N", "Give the model a new last layer, for N classes.", type=int),
        option("--classes NAME", "Name the new head's classes, in their order.", multiple=True),
        step_flags.POOLING,
        *step_flags.ADAPTERS,
    ],
)
_STATE = Section(
    "Carry state, and order side effects",
    "acdc rewrite vad.onnx --state h=h_out --state c=c_out",
    [
        option(
            "--state IN=OUT",
            "Treat this input and output as one variable that is carried from run to run. Both "
            "may hold a *.",
            multiple=True,
        ),
        option(
            "--embed-state",
            "Keep the variables' first values as defaults of the inputs, and write no "
            "NAME.init.onnx.",
        ),
        *policy("unordered", "require_declared_effects"),
    ],
)
_CHECK = Section(
    "Verify the result, and give examples to --verify, --on and --quantize",
    "acdc rewrite model.onnx --opset 13 --verify --data texts.txt",
    [
        option(
            "--verify",
            "Before writing, compare the outputs with the original's, and any gradients with "
            "finite differences.",
        ),
        *flags.EXAMPLES,
    ],
)
_GENERAL = Section(
    "Configure and debug",
    "acdc rewrite model.onnx --config mobile.toml --dump-dir passes/",
    [
        *flags.GENERAL,
        option(
            "--passes A,B",
            "Run only these passes, and those that every rewrite needs.",
            multiple=True,
            shell_complete=completion.passes,
        ),
        option("--dump-dir DIR", "Write the graph as text there, after each pass.", type=PATH),
    ],
)
SECTIONS = (
    *(_OUTPUT, _RUNTIME, _LIMITS, _SIZES, _QUANTIZE, _GRADIENTS, _LOSS, _STEP, _LAYERS),
    *(_STATE, _CHECK, _GENERAL),
)
