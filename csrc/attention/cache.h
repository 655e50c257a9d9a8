// One strided view of keys or values, whether they are dense, paged, ragged or latent.
#pragma once

#include "attention/divisor.h"
#include "attention/formats.h"

namespace ortops {

enum class Scaling : uint8_t { kNone, kPerTensor, kPerChannel, kPerGroup };

// value = decode(code) * scale + offset
struct Affine {
  float scale = 1.f;
  float offset = 0.f;
};

// A row is one token of one KV head. A slot numbers a token's place; see `slot_of` in mask.h.
//
//   layout                      slot                       slot_stride    head_stride
//   dense (B, Nkv, C, D)        b * Nkv * C + j            row            C * row
//   paged (blocks, bs, Nkv, D)  block * bs + j % bs        Nkv * row      row
//   ragged (Mk, Nkv * D)        first key of b + j         Nkv * row      row
//   inputs (B, Sk, Nkv * D)     b * Sk + j                 a token        row
//
// A latent V is the view of K with a smaller `width`.
struct Cache {
  uint8_t* data = nullptr;
  int64_t slot_stride = 0;  // bytes
  int64_t head_stride = 0;  // bytes
  int width = 0;            // channels in a row
  Format format = Format::kFloat32;
  Scaling scaling = Scaling::kNone;
  bool has_half_params = false;
  const float* scale = nullptr;  // kPerTensor: (1); kPerChannel: (Nkv, width)
  void* group_params = nullptr;  // kPerGroup: (slots, Nkv, groups, 2) of `group_format`
  Divisor group_size;
  int groups = 0;
  int heads = 0;  // Nkv

  ORTOPS_SHARED uint8_t* row(int64_t slot, int head) const {
    return data + slot * slot_stride + head * head_stride;
  }

  // Of a group's scale in `group_params`; its offset follows.
  ORTOPS_SHARED int64_t group_index(int64_t slot, int head, int group) const {
    return ((slot * heads + head) * groups + group) * 2;
  }

  ORTOPS_SHARED int group_of(int channel) const { return group_size.quotient(channel); }

  // Of a scale or an offset.
  ORTOPS_SHARED Format group_format() const {
    return has_half_params ? Format::kFloat16 : Format::kFloat32;
  }
  ORTOPS_SHARED int parameter_bytes() const { return has_half_params ? 2 : 4; }

  // The part of the scale that no token changes.
  ORTOPS_SHARED float fixed_scale(int head, int channel) const {
    return scale ? scale[scaling == Scaling::kPerChannel ? head * width + channel : 0] : 1.f;
  }

  ORTOPS_SHARED Affine affine(int64_t slot, int head, int channel) const {
    if (scaling != Scaling::kPerGroup) return {fixed_scale(head, channel), 0.f};
    const int64_t index = group_index(slot, head, group_of(channel));
    return {load_float(group_format(), group_params, index),
            load_float(group_format(), group_params, index + 1)};
  }

  ORTOPS_SHARED float read(int64_t slot, int head, int channel) const {
    const float code = load(format, row(slot, head), channel);
    if (scaling == Scaling::kNone) return code;
    const Affine map = affine(slot, head, channel);
    return code * map.scale + map.offset;
  }

  ORTOPS_SHARED void write_group(int64_t slot, int head, int group, Affine map) const {
    const int64_t index = group_index(slot, head, group);
    store_float(group_format(), group_params, index, map.scale);
    store_float(group_format(), group_params, index + 1, map.offset);
  }

  // The parameters that take codes 0..largest to [low, high], rounded as they will be stored.
  ORTOPS_SHARED Affine fit_range(float low, float high, float largest) const {
    return {round_float(group_format(), (high - low) / largest), round_float(group_format(), low)};
  }

  // Of a group whose values span [low, high]. Float codes have signs, and so need no offset.
  ORTOPS_SHARED Affine fit_group(float low, float high) const {
    const bool shifted = is_unsigned(format);
    return fit_range(shifted ? low : 0.f, shifted ? high : fmaxf(fabsf(low), fabsf(high)),
                     largest_of(format));
  }
};

// A zero scale stores the code of zero.
ORTOPS_SHARED uint32_t quantize(Format format, Affine map, float value) {
  return encode(format, map.scale == 0.f ? 0.f : (value - map.offset) / map.scale);
}

}  // namespace ortops
