// Calls whose arguments do not matter to the stand-in. No CUDA header is included, so none is declared.
#include "machine.h"

#define SUCCEEDS(name) \
  int name(void) { return 0; }
#define LAUNCHES(name)                    \
  int name(void) {                        \
    native_launches += !capturing_stream; \
    return 0;                             \
  }

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)

SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaFree)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphInstantiateWithFlags)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// PyTorch's own kernels.
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaGraphLaunch)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)

SUCCEEDS(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
