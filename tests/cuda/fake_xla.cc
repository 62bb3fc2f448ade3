// What XLA does for a handler on GPUs only, on top of its CPU client: a stream, the initialize
// stage and its state, and graphs. A graph needs fixed addresses, so the operands are copied in and
// out.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "fake_streams.h"
#include "protocol/hash.h"
#include "xla/ffi/api/c_api.h"

namespace fake {
namespace {

constexpr size_t kMargin = 256;
constexpr std::byte kJunk{0x7b};

struct Device {
  cudaStream_t stream = nullptr;
  cudaStream_t for_captures = nullptr;
  void* execution = nullptr;  // the state of the initialize stage
};

// One call on one device, with its own memory.
struct Site {
  std::vector<std::byte*> buffers;  // of the operands, then of the results
  Graph graph;
};

struct Wrapped {
  XLA_FFI_Handler* handler;
  bool has_initialize_stage;
  bool ends_execution;
};

std::array<Wrapped, 32> wrapped;
std::array<Device, 64> devices;
std::mutex mutex;
std::map<uint64_t, Site> sites;
std::atomic<void (*)(void*)> delete_state;

thread_local const XLA_FFI_Api* real_api;
thread_local cudaStream_t given_stream;

XLA_FFI_Error* error(const char* text) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, text,
                                 XLA_FFI_Error_Code_INTERNAL};
  return real_api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Api gpu_api() {
  XLA_FFI_Api api = *real_api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = given_stream;
    return nullptr;
  };
  api.XLA_FFI_State_Set = [](XLA_FFI_State_Set_Args* args) -> XLA_FFI_Error* {
    if (args->stage != XLA_FFI_ExecutionStage_INITIALIZE) return real_api->XLA_FFI_State_Set(args);
    void*& state = devices.at(current_device).execution;
    if (state != nullptr) return error("the stand-in runs one program at a time on a device");
    state = args->state;
    return nullptr;
  };
  api.XLA_FFI_State_Get = [](XLA_FFI_State_Get_Args* args) -> XLA_FFI_Error* {
    if (args->stage != XLA_FFI_ExecutionStage_INITIALIZE) return real_api->XLA_FFI_State_Get(args);
    args->state = devices.at(current_device).execution;
    return nullptr;
  };
  api.XLA_FFI_Type_Register = [](XLA_FFI_Type_Register_Args* args) {
    delete_state = args->type_info->deleter;
    return real_api->XLA_FFI_Type_Register(args);
  };
  return api;
}

// Returns the handler's traits.
uint32_t ask_for_metadata(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame) {
  XLA_FFI_Metadata metadata{};
  XLA_FFI_Metadata_Extension question{};
  question.extension_base.type = XLA_FFI_Extension_Metadata;
  question.metadata = &metadata;
  frame.extension_start = reinterpret_cast<decltype(frame.extension_start)>(&question);
  handler(&frame);
  return metadata.traits;
}

void end_execution(Device& device) {
  if (device.execution != nullptr) delete_state.load()(std::exchange(device.execution, nullptr));
}

size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  size_t bytes = 1;
  switch (buffer.dtype) {
      // clang-format off
    case XLA_FFI_DataType_S16: case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16: case XLA_FFI_DataType_BF16: bytes = 2; break;
    case XLA_FFI_DataType_S32: case XLA_FFI_DataType_U32: case XLA_FFI_DataType_F32: bytes = 4; break;
    case XLA_FFI_DataType_S64: case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64: case XLA_FFI_DataType_C64: bytes = 8; break;
    case XLA_FFI_DataType_C128: bytes = 16; break;
    default: break;
      // clang-format on
  }
  for (int64_t d = 0; d < buffer.rank; ++d) bytes *= buffer.dims[d];
  return bytes;
}

// Calls with equal attributes and shapes would be captured alike.
uint64_t key_of(const XLA_FFI_CallFrame& frame, const std::vector<XLA_FFI_Buffer>& buffers) {
  using jaxcoll::mix, jaxcoll::mix_all;
  uint64_t key = mix(current_device, knobs.overlap);
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    const void* value = frame.attrs.attrs[i];
    if (frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      const auto* text = static_cast<const XLA_FFI_ByteSpan*>(value);
      key = mix_all(key, std::string_view(text->ptr, text->len));
    } else if (frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR) {
      key = mix(key, *static_cast<int64_t*>(static_cast<const XLA_FFI_Scalar*>(value)->value));
    } else {
      const auto* list = static_cast<const XLA_FFI_Array*>(value);
      key = mix_all(key, std::span(static_cast<int64_t*>(list->data), list->size));
    }
  }
  for (const XLA_FFI_Buffer& buffer : buffers) {
    key = mix_all(mix(key, buffer.dtype), std::span(buffer.dims, buffer.rank));
  }
  return key;
}

Site& site_for(uint64_t key, const std::vector<XLA_FFI_Buffer>& buffers, size_t operands) {
  const std::scoped_lock lock(mutex);
  Site& site = sites[key];
  for (size_t i = site.buffers.size(); i < buffers.size(); ++i) {
    std::byte* data = nullptr;
    for (size_t j = 0; j < operands && i >= operands; ++j) {
      const bool is_forced = knobs.overlap != 0 && i == operands && j == 1;
      const bool is_alias = buffers[j].data == buffers[i].data && bytes_of(buffers[i]) > 0;
      if (is_forced || is_alias) data = site.buffers[j];
    }
    if (data == nullptr)
      data = new (std::align_val_t{256}) std::byte[bytes_of(buffers[i]) + kMargin];
    site.buffers.push_back(data);
  }
  return site;
}

XLA_FFI_Error* run_op(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame, const Device& device) {
  const size_t operands = frame.args.size;
  std::vector<XLA_FFI_Buffer> real;
  for (void* buffer : std::span(frame.args.args, operands)) {
    real.push_back(*static_cast<XLA_FFI_Buffer*>(buffer));
  }
  for (void* buffer : std::span(frame.rets.rets, frame.rets.size)) {
    real.push_back(*static_cast<XLA_FFI_Buffer*>(buffer));
  }
  Site& site = site_for(key_of(frame, real) ^ reinterpret_cast<uintptr_t>(handler), real, operands);
  std::vector<XLA_FFI_Buffer> own = real;
  std::vector<void*> pointers;
  for (size_t i = 0; i < real.size(); ++i) {
    own[i].data = site.buffers[i];
    pointers.push_back(&own[i]);
    std::fill_n(site.buffers[i], bytes_of(real[i]) + kMargin, kJunk);
    if (i >= operands) continue;
    const auto* from = static_cast<const std::byte*>(real[i].data);
    enqueue(device.stream, "",
            [to = site.buffers[i], data = std::vector(from, from + bytes_of(real[i]))] {
              std::ranges::copy(data, to);
            });
  }
  frame.args.args = pointers.data();
  frame.rets.rets = pointers.data() + operands;

  if (knobs.graphs == 0) {
    if (XLA_FFI_Error* failure = handler(&frame)) return failure;
  } else {
    if (site.graph == nullptr) {
      begin_capture(given_stream = device.for_captures);
      XLA_FFI_Error* failure = handler(&frame);
      site.graph = end_capture(device.for_captures);
      if (failure != nullptr) return failure;
      if (site.graph == nullptr) return error("the capture is invalid");
    }
    replay(site.graph, device.stream);
  }
  if (knobs.no_sync != 0) return nullptr;
  cudaStreamSynchronize(device.stream);
  for (size_t i = operands; i < real.size(); ++i) {
    std::byte* end = site.buffers[i] + bytes_of(real[i]);
    if (std::count(end, end + kMargin, kJunk) != kMargin) return error("a result has overflowed");
    std::copy(site.buffers[i], end, static_cast<std::byte*>(real[i].data));
  }
  return nullptr;
}

XLA_FFI_Error* as_on_gpu(const Wrapped& target, XLA_FFI_CallFrame* given) {
  real_api = given->api;
  const XLA_FFI_Api api = gpu_api();
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  if (frame.extension_start != nullptr &&
      frame.extension_start->type == XLA_FFI_Extension_Metadata) {
    return target.handler(&frame);
  }
  XLA_FFI_DeviceOrdinal_Get_Args where{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                       frame.ctx, 0};
  if (XLA_FFI_Error* failure = real_api->XLA_FFI_DeviceOrdinal_Get(&where)) return failure;
  Device& device =
      devices.at(current_device = where.device_ordinal % 2048 + where.device_ordinal / 2048 * 8);
  if (device.stream == nullptr) {
    cudaStreamCreateWithFlags(&device.stream, 0);
    cudaStreamCreateWithFlags(&device.for_captures, 0);
  }
  given_stream = device.stream;

  XLA_FFI_Error* failure = nullptr;
  if (target.has_initialize_stage) {
    XLA_FFI_CallFrame early = frame;
    early.stage = XLA_FFI_ExecutionStage_INITIALIZE;
    failure = target.handler(&early);
  }
  const bool is_op = (ask_for_metadata(target.handler, frame) &
                      XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE) != 0;
  waits_in_this_call = is_op ? 0 : INT32_MIN;
  if (failure == nullptr) {
    failure = is_op ? run_op(target.handler, frame, device) : target.handler(&frame);
  }
  if (failure != nullptr || target.ends_execution) end_execution(device);
  return failure;
}

template <size_t... kIndex>
std::array<XLA_FFI_Handler*, sizeof...(kIndex)> wrappers(std::index_sequence<kIndex...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return as_on_gpu(wrapped[kIndex], frame); }...};
}

}  // namespace
}  // namespace fake

using namespace fake;

extern "C" {

[[gnu::visibility("default")]] XLA_FFI_Handler* fake_wrap(size_t index, XLA_FFI_Handler* handler,
                                                          bool has_initialize_stage,
                                                          bool ends_execution) {
  wrapped.at(index) = {handler, has_initialize_stage, ends_execution};
  return wrappers(std::make_index_sequence<wrapped.size()>()).at(index);
}

// XLA does this when anything fails, but its CPU client does not say when that is.
[[gnu::visibility("default")]] void fake_end_executions() {
  for (Device& device : devices) {
    end_execution(device);
    if (device.stream != nullptr) cudaStreamSynchronize(device.stream);
  }
}

// Returns the old value.
[[gnu::visibility("default")]] int fake_set(const char* name, int value) {
  const std::map<std::string, std::atomic<int>*> all{
      {"side_first", &knobs.side_first}, {"dropped_wait", &knobs.dropped_wait},
      {"graphs", &knobs.graphs},         {"overlap", &knobs.overlap},
      {"no_sync", &knobs.no_sync},       {"peer_access", &knobs.peer_access},
      {"atomics", &knobs.atomics}};
  return all.at(name)->exchange(value);
}

// Stands between two calls that XLA's CPU client would otherwise run in any order.
[[gnu::visibility("default")]] XLA_FFI_Error* fake_touch(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start != nullptr &&
      frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->api_version = {
        XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  }
  return nullptr;
}

}  // extern "C"
