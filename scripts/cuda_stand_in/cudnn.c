// As much of cuDNN as makes onnxruntime build its plans. Running one does nothing.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { BAD_PARAMETER = 2000, NOT_SUPPORTED = 3000, MOST_AXES = 8, WORKSPACE = 256 };

size_t cudnnGetVersion(void) { return 91200; }

// Tensors. As in the real one, a size of 0 and more than 8 axes are refused.

struct tensor {
    int type, rank, sizes[MOST_AXES], strides[MOST_AXES];
};

int cudnnSetTensorNdDescriptor(struct tensor *x, int type, int rank, int *sizes, int *strides) {
    if (rank > MOST_AXES) return NOT_SUPPORTED;
    *x = (struct tensor){type, rank};
    for (int axis = 0; axis < rank; axis++) {
        if (sizes[axis] < 1) return BAD_PARAMETER;
        x->sizes[axis] = sizes[axis], x->strides[axis] = strides[axis];
    }
    return 0;
}

int cudnnGetTensorNdDescriptor(struct tensor *x, int room, int *type, int *rank, int *sizes, int *strides) {
    *type = x->type, *rank = x->rank;
    for (int axis = 0; axis < x->rank && axis < room; axis++)
        sizes[axis] = x->sizes[axis], strides[axis] = x->strides[axis];
    return 0;
}

int cudnnGetReductionIndicesSize(void *handle, void *reduction, void *x, void *y, size_t *size) {
    return *size = WORKSPACE, 0;
}
int cudnnGetReductionWorkspaceSize(void *handle, void *reduction, void *x, void *y, size_t *size) {
    return *size = WORKSPACE, 0;
}

// Recurrent layers. Each of their matrices is said to be one number, at the start of the space.

int cudnnDropoutGetStatesSize(void *handle, size_t *size) { return *size = WORKSPACE, 0; }
int cudnnGetRNNWeightSpaceSize(void *handle, void *layer, size_t *size) { return *size = WORKSPACE, 0; }
int cudnnGetRNNTempSpaceSizes(void *handle, void *layer, int mode, void *x, size_t *work, size_t *reserve) {
    return *work = *reserve = WORKSPACE, 0;
}
int cudnnGetRNNWeightParams(void *handle, void *layer, int direction, size_t size, void *space, int gate,
                            struct tensor *matrix, void **at, struct tensor *bias, void **bias_at) {
    struct tensor one = {0, 3, {1, 1, 1}, {1, 1, 1}};
    if (matrix) *matrix = one, *at = space;
    if (bias) *bias = one, *bias_at = space;
    return 0;
}

// The graph API. Its heuristic offers one engine, which has no knobs and no notes.

enum { INT64 = 3, NUMERICAL_NOTE = 11, DESCRIPTOR = 15, BEHAVIOR_NOTE = 19 };
enum { KNOB_CHOICE = 18, CHAR = 24 };
enum { HEURISTIC_RESULTS = 202, KNOB_CHOICES = 302, KNOB_INFO = 1302 };

int cudnnBackendCreateDescriptor(int kind, void **descriptor) { return *descriptor = malloc(1), 0; }
int cudnnBackendDestroyDescriptor(void *descriptor) { return free(descriptor), 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *items) {
    int is_empty = type == NUMERICAL_NOTE || type == BEHAVIOR_NOTE || type == KNOB_CHOICE ||
                   name == KNOB_CHOICES || name == KNOB_INFO;
    if (count) *count = !is_empty && (room > 0 || name == HEURISTIC_RESULTS);
    if (items && room > 0 && type != DESCRIPTOR)  // the caller made its descriptors itself
        memset(items, 0, type == INT64 ? 8 : type == CHAR ? 1 : 4);
    return 0;
}
