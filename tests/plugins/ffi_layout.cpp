// Compiles only if the structs that csrc declares from XLA's ABI lie as in XLA's own header.
#include <xla/ffi/api/c_api.h>

#include "pjrt/ffi_abi.h"

namespace torch_pjrt::pjrt::abi {

#define SAME(Ours, ours, Theirs, theirs)                            \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(decltype(Ours::ours)) == sizeof(decltype(Theirs::theirs)))

static_assert(XLA_FFI_API_MAJOR == 0);
static_assert(MetadataExtension::kType == XLA_FFI_Extension_Metadata);
SAME(Extension, type, XLA_FFI_Extension_Base, type);
SAME(Version, major, XLA_FFI_Api_Version, major_version);
SAME(Version, minor, XLA_FFI_Api_Version, minor_version);
SAME(Metadata, version, XLA_FFI_Metadata, api_version);
SAME(Metadata, traits, XLA_FFI_Metadata, traits);
SAME(MetadataExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(CreateErrorArgs, message, XLA_FFI_Error_Create_Args, message);
SAME(CreateErrorArgs, code, XLA_FFI_Error_Create_Args, errc);
SAME(DestroyErrorArgs, error, XLA_FFI_Error_Destroy_Args, error);
SAME(ScheduleArgs, context, XLA_FFI_ThreadPool_Schedule_Args, ctx);
SAME(ScheduleArgs, task, XLA_FFI_ThreadPool_Schedule_Args, task);
SAME(ScheduleArgs, data, XLA_FFI_ThreadPool_Schedule_Args, data);
SAME(ThreadCountArgs, count, XLA_FFI_ThreadPool_NumThreads_Args, num_threads);
SAME(StreamArgs, context, XLA_FFI_Stream_Get_Args, ctx);
SAME(StreamArgs, stream, XLA_FFI_Stream_Get_Args, stream);
SAME(Api, stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(Api, version, XLA_FFI_Api, api_version);
SAME(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(Api, destroy_error, XLA_FFI_Api, XLA_FFI_Error_Destroy);
SAME(Api, schedule, XLA_FFI_Api, XLA_FFI_ThreadPool_Schedule);
SAME(Api, thread_count, XLA_FFI_Api, XLA_FFI_ThreadPool_NumThreads);
SAME(ArrayBuffer, dtype, XLA_FFI_Buffer, dtype);
SAME(ArrayBuffer, data, XLA_FFI_Buffer, data);
SAME(ArrayBuffer, rank, XLA_FFI_Buffer, rank);
SAME(ArrayBuffer, dims, XLA_FFI_Buffer, dims);
SAME(BufferList, size, XLA_FFI_Args, size);
SAME(BufferList, buffers, XLA_FFI_Args, args);
SAME(BufferList, buffers, XLA_FFI_Rets, rets);
SAME(ArrayAttribute, size, XLA_FFI_Array, size);
SAME(ArrayAttribute, data, XLA_FFI_Array, data);
SAME(AttributeList, size, XLA_FFI_Attrs, size);
SAME(AttributeList, values, XLA_FFI_Attrs, attrs);
SAME(FfiFrame, api, XLA_FFI_CallFrame, api);
SAME(FfiFrame, context, XLA_FFI_CallFrame, ctx);
SAME(FfiFrame, operands, XLA_FFI_CallFrame, args);
SAME(FfiFrame, results, XLA_FFI_CallFrame, rets);
SAME(FfiFrame, attributes, XLA_FFI_CallFrame, attrs);

}  // namespace torch_pjrt::pjrt::abi
