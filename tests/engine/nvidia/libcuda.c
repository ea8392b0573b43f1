// As much of NVIDIA's driver as the engine calls: two H100s that run nothing, and tell `on_launch` what they were given.
#include <stdint.h>
#include <stdlib.h>

#include "cuda.h"

int modules_loaded, contexts_on[2];
void (*on_launch)(const CUlaunchConfig *config, CUstream stream, void **parameters);
static __thread CUcontext current;

#define GIVE(where, what) { *where = what; return CUDA_SUCCESS; }
#define SUCCEED { return CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) SUCCEED
CUresult cuDeviceGetCount(int *count) GIVE(count, 2)
CUresult cuDeviceGet(CUdevice *device, int index) GIVE(device, index)
CUresult cuDriverGetVersion(int *version) GIVE(version, atoi(getenv("STUB_CUDA_VERSION")))
CUresult cuGetErrorString(CUresult error, const char **text) GIVE(text, "an error")
CUresult cuCtxSetCurrent(CUcontext context) GIVE(&current, context)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) GIVE(context, (contexts_on[device]++, (CUcontext)&contexts_on[device]))
CUresult cuModuleLoadData(CUmodule *module, const void *image) GIVE(module, (CUmodule)(intptr_t)++modules_loaded)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) GIVE(function, (CUfunction)module)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) SUCCEED

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: GIVE(value, 9)
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: GIVE(value, 132)
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: GIVE(value, 227 << 10)
    default: GIVE(value, 0)
  }
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  on_launch(config, config->hStream, parameters);
  return current == (CUcontext)&contexts_on[1] ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
