// The part of ONNX Runtime's C API that ortops calls.
//
// No wheel ships ORT's headers, but the API is an append-only table of function pointers, so a slot
// number and a signature are all that a call needs. tests/library/test_abi.py checks every
// declaration here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ortops::ort {

inline constexpr uint32_t kApiVersion = 20;

struct OrtApi;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

enum ONNXTensorElementDataType : int {
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8 = 3,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 = 6,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 = 7,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL = 9,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 = 10,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16 = 16,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN = 17,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2 = 19,
};
enum OrtCustomOpInputOutputCharacteristic : int {
  INPUT_OUTPUT_REQUIRED = 0,
  INPUT_OUTPUT_OPTIONAL = 1,
};
enum OrtErrorCode : int { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum OrtLoggingLevel : int { ORT_LOGGING_LEVEL_WARNING = 2 };
enum OrtMemType : int { OrtMemTypeCPUInput = -2, OrtMemTypeDefault = 0 };
enum OrtOpAttrType : int { ORT_OP_ATTR_INT = 1, ORT_OP_ATTR_STRING = 5 };

struct OrtApiBase {
  const OrtApi* (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

// Only the leading members: ORT owns every instance.
struct OrtAllocator {
  uint32_t version;
  void* (*Alloc)(OrtAllocator*, size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
};

struct OrtCustomOp {
  uint32_t version;
  void* (*CreateKernel)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*);
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  ONNXTensorElementDataType (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  ONNXTensorElementDataType (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  OrtCustomOpInputOutputCharacteristic (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  OrtCustomOpInputOutputCharacteristic (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  OrtMemType (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const OrtCustomOp*);
  int (*GetVariadicInputHomogeneity)(const OrtCustomOp*);
  int (*GetVariadicOutputMinArity)(const OrtCustomOp*);
  int (*GetVariadicOutputHomogeneity)(const OrtCustomOp*);
  OrtStatus* (*CreateKernelV2)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const OrtCustomOp*);
  int (*GetEndVersion)(const OrtCustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  size_t (*GetAliasMap)(int**, int**);
  void (*ReleaseAliasMap)(int*, int*);
};

// Set once, when the library is first registered.
inline const OrtApi* api_table = nullptr;

template <size_t kSlot, class Signature>
struct Entry;

template <size_t kSlot, class Result, class... Arguments>
struct Entry<kSlot, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*const*)(Arguments...)>(api_table)[kSlot](arguments...);
  }
};

#define ORTOPS_ENTRY(slot, Result, name, parameters) \
  inline constexpr Entry<slot, Result parameters> name {}

ORTOPS_ENTRY(0, OrtStatus*, CreateStatus, (OrtErrorCode, const char*));
ORTOPS_ENTRY(2, const char*, GetErrorMessage, (const OrtStatus*));
ORTOPS_ENTRY(26, OrtStatus*, CreateCustomOpDomain, (const char*, OrtCustomOpDomain**));
ORTOPS_ENTRY(27, OrtStatus*, CustomOpDomain_Add, (OrtCustomOpDomain*, const OrtCustomOp*));
ORTOPS_ENTRY(28, OrtStatus*, AddCustomOpDomain, (OrtSessionOptions*, OrtCustomOpDomain*));
ORTOPS_ENTRY(51, OrtStatus*, GetTensorMutableData, (OrtValue*, void**));
ORTOPS_ENTRY(57, OrtStatus*, CreateTensorTypeAndShapeInfo, (OrtTensorTypeAndShapeInfo**));
ORTOPS_ENTRY(58, OrtStatus*, SetTensorElementType,
             (OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType));
ORTOPS_ENTRY(59, OrtStatus*, SetDimensions, (OrtTensorTypeAndShapeInfo*, const int64_t*, size_t));
ORTOPS_ENTRY(60, OrtStatus*, GetTensorElementType,
             (const OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType*));
ORTOPS_ENTRY(61, OrtStatus*, GetDimensionsCount, (const OrtTensorTypeAndShapeInfo*, size_t*));
ORTOPS_ENTRY(62, OrtStatus*, GetDimensions, (const OrtTensorTypeAndShapeInfo*, int64_t*, size_t));
ORTOPS_ENTRY(63, OrtStatus*, GetSymbolicDimensions,
             (const OrtTensorTypeAndShapeInfo*, const char**, size_t));
ORTOPS_ENTRY(65, OrtStatus*, GetTensorTypeAndShape, (const OrtValue*, OrtTensorTypeAndShapeInfo**));
ORTOPS_ENTRY(75, OrtStatus*, AllocatorAlloc, (OrtAllocator*, size_t, void**));
ORTOPS_ENTRY(85, OrtStatus*, KernelInfoGetAttribute_float,
             (const OrtKernelInfo*, const char*, float*));
ORTOPS_ENTRY(86, OrtStatus*, KernelInfoGetAttribute_int64,
             (const OrtKernelInfo*, const char*, int64_t*));
ORTOPS_ENTRY(87, OrtStatus*, KernelInfoGetAttribute_string,
             (const OrtKernelInfo*, const char*, char*, size_t*));
ORTOPS_ENTRY(88, OrtStatus*, KernelContext_GetInputCount, (const OrtKernelContext*, size_t*));
ORTOPS_ENTRY(90, OrtStatus*, KernelContext_GetInput,
             (const OrtKernelContext*, size_t, const OrtValue**));
ORTOPS_ENTRY(91, OrtStatus*, KernelContext_GetOutput,
             (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**));
ORTOPS_ENTRY(93, void, ReleaseStatus, (OrtStatus*));
ORTOPS_ENTRY(99, void, ReleaseTensorTypeAndShapeInfo, (OrtTensorTypeAndShapeInfo*));
ORTOPS_ENTRY(130, OrtStatus*, AddSessionConfigEntry,
             (OrtSessionOptions*, const char*, const char*));
ORTOPS_ENTRY(132, void, ReleaseAllocator, (OrtAllocator*));
ORTOPS_ENTRY(162, OrtStatus*, KernelInfoGetAttributeArray_float,
             (const OrtKernelInfo*, const char*, float*, size_t*));
ORTOPS_ENTRY(163, OrtStatus*, KernelInfoGetAttributeArray_int64,
             (const OrtKernelInfo*, const char*, int64_t*, size_t*));
ORTOPS_ENTRY(193, OrtStatus*, KernelContext_GetGPUComputeStream, (const OrtKernelContext*, void**));
ORTOPS_ENTRY(231, OrtStatus*, KernelInfo_GetOutputCount, (const OrtKernelInfo*, size_t*));
ORTOPS_ENTRY(233, OrtStatus*, KernelInfo_GetOutputName,
             (const OrtKernelInfo*, size_t, char*, size_t*));
ORTOPS_ENTRY(237, OrtStatus*, HasSessionConfigEntry, (const OrtSessionOptions*, const char*, int*));
ORTOPS_ENTRY(245, OrtStatus*, KernelInfo_GetLogger, (const OrtKernelInfo*, const OrtLogger**));
ORTOPS_ENTRY(247, OrtStatus*, Logger_LogMessage,
             (const OrtLogger*, OrtLoggingLevel, const char*, const char*, int, const char*));
ORTOPS_ENTRY(253, OrtStatus*, KernelContext_GetAllocator,
             (const OrtKernelContext*, const OrtMemoryInfo*, OrtAllocator**));
ORTOPS_ENTRY(267, OrtStatus*, ShapeInferContext_GetInputCount,
             (const OrtShapeInferContext*, size_t*));
ORTOPS_ENTRY(268, OrtStatus*, ShapeInferContext_GetInputTypeShape,
             (const OrtShapeInferContext*, size_t, OrtTensorTypeAndShapeInfo**));
ORTOPS_ENTRY(269, OrtStatus*, ShapeInferContext_GetAttribute,
             (const OrtShapeInferContext*, const char*, const OrtOpAttr**));
ORTOPS_ENTRY(270, OrtStatus*, ShapeInferContext_SetOutputTypeShape,
             (const OrtShapeInferContext*, size_t, const OrtTensorTypeAndShapeInfo*));
ORTOPS_ENTRY(271, OrtStatus*, SetSymbolicDimensions,
             (OrtTensorTypeAndShapeInfo*, const char**, size_t));
ORTOPS_ENTRY(272, OrtStatus*, ReadOpAttr,
             (const OrtOpAttr*, OrtOpAttrType, void*, size_t, size_t*));
ORTOPS_ENTRY(274, OrtStatus*, KernelContext_ParallelFor,
             (const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*));
ORTOPS_ENTRY(277, OrtStatus*, KernelContext_GetScratchBuffer,
             (const OrtKernelContext*, const OrtMemoryInfo*, size_t, void**));
ORTOPS_ENTRY(278, OrtStatus*, KernelInfoGetAllocator,
             (const OrtKernelInfo*, OrtMemType, OrtAllocator**));

#undef ORTOPS_ENTRY

}  // namespace ortops::ort
