// stapes._native: checks shapes and bounds, then runs a kernel without the interpreter lock.
// src/stapes/_native.pyi lists the signatures.
#include "../parallel.h"
#include "array.h"
#include "recording.h"

namespace stapes {
namespace {

using Object = nb::handle;

int64_t round_up(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

const float* optional_floats(Object object, const char* name, int64_t size) {
  return object.is_none() ? nullptr : Array(object, name).vector<const float>(size);
}

// `parts` is (epsilon, or None for no norm; channel scale; whether the norm removes the mean).
Prologue read_prologue(const nb::tuple& parts, int64_t columns) {
  require(parts.size() == 3, "prologue", "must have three parts");
  const bool normalize = !parts[0].is_none();
  return {normalize, normalize ? nb::cast<float>(parts[0]) : 0.0f,
          Array(parts[1], "channel scale").vector<const float>(columns), nb::cast<bool>(parts[2])};
}

Activation read_activation(Object name) {
  if (name.is_none()) return Activation::none;
  const std::string text = nb::cast<const char*>(name);
  require(text == "gelu" || text == "silu" || text == "relu", "activation", "is unknown");
  return text == "gelu" ? Activation::gelu : text == "silu" ? Activation::silu : Activation::relu;
}

// `parts` is (bias or None, the activation's name or None, residual or None).
Epilogue read_epilogue(const nb::tuple& parts, const Output& out) {
  require(parts.size() == 3, "epilogue", "must have three parts");
  return {
      optional_floats(parts[0], "bias", out.columns), read_activation(parts[1]),
      parts[2].is_none() ? Input{} : Array(parts[2], "residual").matrix<const float>(out.rows, out.columns)};
}

Storage storage_of(const Array& array) {
  if (array.dtype == nb::dlpack::dtype{uint8_t(nb::dlpack::dtype_code::Float), 16, 1})
    return Storage::float16;
  if (array.dtype == nb::dlpack::dtype{uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1})
    return Storage::bfloat16;
  array.check(array.dtype == nb::dtype<float>(), "has the wrong element type");
  return Storage::float32;
}

PagedCache read_cache(const Array& cache) {
  const bool is_int8 = cache.dtype == nb::dtype<int8_t>();
  const int64_t block = cache.axes == 4 ? cache.shape[3] - (is_int8 ? kPageTokens * sizeof(float) : 0) : 0;
  cache.check(block > 0 && cache.shape[1] == 2 && block % (kPageTokens * kHeadMultiple) == 0,
              "must be [pages, 2, heads, page tokens * head size], with a head size that 16 divides");
  return {cache.data, is_int8 ? Storage::int8 : storage_of(cache), cache.strides[0], cache.shape[2],
          block / kPageTokens};
}

void check_indices(const int64_t* indices, int64_t count, int64_t limit, const char* name) {
  for (int64_t i = 0; i < count; ++i) require(indices[i] >= 0 && indices[i] < limit, name, "is out of range");
}

// The check is recorded like a kernel, since each replay of a recording has other indices.
const int64_t* indices_below(Object object, const char* name, int64_t size, int64_t limit) {
  const Array array(object, name);
  const int64_t* indices = array.vector<const int64_t>(size);
  launch_check(check_indices, indices, array.shape[0], limit, name);
  return indices;
}

void check_lengths(const PagedKeys& keys, int64_t rows, int64_t pages) {
  for (int64_t row = 0; row < rows; ++row)
    require(keys.lengths[row] > 0 && keys.lengths[row] <= (pages - keys.page_starts[row]) * kPageTokens,
            "lengths", "is out of range");
}

struct Offsets {
  const int64_t* starts;
  int64_t sequences;
};

Offsets read_offsets(Object offsets, int64_t rows, int64_t longest) {
  const Array bounds(offsets, "offsets");
  const int64_t *starts = bounds.vector<const int64_t>(), sequences = bounds.shape[0] - 1;
  bounds.check(starts[0] == 0 && starts[sequences] == rows, "must run from 0 to the number of rows");
  for (int64_t i = 0; i < sequences; ++i) bounds.check(starts[i] < starts[i + 1], "must rise");
  for (int64_t i = 0; i < sequences; ++i)
    bounds.check(starts[i + 1] - starts[i] <= longest, "has a sequence that is too long");
  return {starts, sequences};
}

// `object` is None, or (keys, values, bias, each sequence's first).
SharedKeys read_shared_keys(Object object, int64_t sequences, int64_t columns) {
  if (object.is_none()) return {};
  const auto parts = nb::cast<nb::tuple>(object);
  require(parts.size() == 4, "shared keys", "must have four parts");
  const Input k = Array(parts[0], "shared k").matrix<const float>(-1, columns);
  const Input v = Array(parts[1], "shared v").matrix<const float>(k.rows, columns);
  return {{k, v, optional_floats(parts[2], "shared bias", k.rows)},
          indices_below(parts[3], "firsts", sequences, k.rows + 1)};
}

void quantize_weight(const Kernels& kernels, Object weight, Object channel_scale, Object out, Object scales) {
  const Input from = Array(weight, "weight").matrix<const float>();
  const float* factors = Array(channel_scale, "channel scale").vector<const float>(from.columns);
  const auto to = Array(out, "out").matrix<int8_t>(from.rows, round_up(from.columns, kRotationBlock));
  float* row_scales = Array(scales, "scales").vector<float>(from.rows);
  launch(kernels.quantize_weight, from, factors, to, row_scales);
}

void pack_int8(const Kernels& kernels, Object weight, Object packed) {
  const auto from = Array(weight, "weight").matrix<const int8_t>();
  require(from.columns % kRotationBlock == 0, "weight", "must be padded to whole rotation blocks");
  int8_t* to = Array(packed, "packed").vector<int8_t>(round_up(from.rows, kernels.int8_panel) * from.columns);
  launch(kernels.pack_int8, from, to);
}

void int8_linear(const Kernels& kernels, Object x, nb::tuple prologue, Object packed, Object weight_scales,
                 nb::tuple epilogue, Object out) {
  const Input from = Array(x, "x").matrix<const float>();
  const Output to = Array(out, "out").matrix<float>(from.rows);
  const int64_t bytes = round_up(to.columns, kernels.int8_panel) * round_up(from.columns, kRotationBlock);
  const int8_t* weights = Array(packed, "packed").vector<const int8_t>(bytes);
  const float* scales = Array(weight_scales, "weight scales").vector<const float>(to.columns);
  const Prologue before = read_prologue(prologue, from.columns);
  const Epilogue after = read_epilogue(epilogue, to);
  launch(kernels.int8_linear, from, before, weights, scales, after, to);
}

void quantize_rows(const Kernels& kernels, Object x, nb::tuple prologue, Object out, Object scales) {
  const Input from = Array(x, "x").matrix<const float>();
  const auto to = Array(out, "out").matrix<int8_t>(from.rows, round_up(from.columns, kRotationBlock));
  float* row_scales = Array(scales, "scales").vector<float>(from.rows);
  const Prologue before = read_prologue(prologue, from.columns);
  launch(kernels.quantize_rows, from, before, to, row_scales);
}

void dequantize(const Kernels& kernels, Object sums, Object row_scales, Object weight_scales,
                nb::tuple epilogue, Object out) {
  const auto from = Array(sums, "sums").matrix<const int32_t>();
  const Output to = Array(out, "out").matrix<float>(from.rows, from.columns);
  const float* per_row = Array(row_scales, "row scales").vector<const float>(to.rows);
  const float* per_column = Array(weight_scales, "weight scales").vector<const float>(to.columns);
  const Epilogue after = read_epilogue(epilogue, to);
  launch(kernels.dequantize, from, per_row, per_column, after, to);
}

void float_linear(const Kernels& kernels, Object x, Object packed, nb::tuple epilogue, Object out) {
  const Input from = Array(x, "x").matrix<const float>();
  const Output to = Array(out, "out").matrix<float>(from.rows);
  const Array weights(packed, "packed");
  weights.check(
      weights.axes == 1 && weights.shape[0] == round_up(to.columns, kernels.float_panel) * from.columns,
      "has the wrong shape");
  const Storage storage = storage_of(weights);
  const Epilogue after = read_epilogue(epilogue, to);
  launch(kernels.float_linear, from, weights.data, storage, after, to);
}

void serial_float_linear(const Kernels& kernels, Object x, Object packed, nb::tuple epilogue, Object out) {
  const Input from = Array(x, "x").matrix<const float>();
  const Output to = Array(out, "out").matrix<float>(from.rows);
  const float* weights =
      Array(packed, "packed").vector<const float>(round_up(to.columns, kernels.float_panel) * from.columns);
  const Epilogue after = read_epilogue(epilogue, to);
  launch(kernels.serial_float_linear, from, weights, after, to);
}

void lstm(const Kernels& kernels, Object gates, Object packed, Object state, Object out) {
  const Output to = Array(out, "out").matrix<float>();
  require(to.columns % kHeadMultiple == 0, "out", "must have a width that 16 divides");
  const Input inputs = Array(gates, "gates").matrix<const float>(to.rows, 4 * to.columns);
  const float* weights =
      Array(packed, "packed").vector<const float>(round_up(inputs.columns, kernels.float_panel) * to.columns);
  const Output carried = Array(state, "state").matrix<float>(2, to.columns);
  launch(kernels.lstm, inputs, weights, carried, to);
}

void attention(const Kernels& kernels, Object q, Object k, Object v, Object offsets, Object key_bias,
               Object shared, int64_t head_size, int bits, Object out) {
  const Input queries = Array(q, "q").matrix<const float>();
  const int64_t rows = queries.rows, columns = queries.columns;
  require(head_size > 0 && head_size % kHeadMultiple == 0 && columns % head_size == 0, "head size",
          "must be a multiple of 16 that divides the row");
  const Input keys = Array(k, "k").matrix<const float>(rows, columns);
  const Input values = Array(v, "v").matrix<const float>(rows, columns);
  const Output to = Array(out, "out").matrix<float>(rows, columns);
  const float* bias = optional_floats(key_bias, "key bias", rows);
  const auto [starts, sequences] = read_offsets(offsets, rows, rows);
  const Attention attend = bits <= 8    ? kernels.attention_8_bit
                           : bits <= 16 ? kernels.attention_16_bit
                                        : kernels.attention;
  launch(attend, queries, KeyRows{keys, values, bias}, read_shared_keys(shared, sequences, columns), starts,
         sequences, head_size, to);
}

void write_cache(const Kernels& kernels, Object k, Object v, Object slots, Object cache) {
  const Array pool(cache, "cache");
  const PagedCache paged = read_cache(pool);
  const Input keys = Array(k, "k").matrix<const float>(-1, paged.heads * paged.head_size);
  const Input values = Array(v, "v").matrix<const float>(keys.rows, keys.columns);
  const int64_t* places = indices_below(slots, "slots", keys.rows, pool.shape[0] * kPageTokens);
  launch(kernels.write_cache, keys, values, places, paged);
}

void paged_attention(const Kernels& kernels, Object q, Object cache, Object pages, Object page_starts,
                     Object lengths, Object key_bias, Object out) {
  const Array pool(cache, "cache"), table(pages, "pages");
  const PagedCache paged = read_cache(pool);
  const Input queries = Array(q, "q").matrix<const float>();
  require(queries.columns % (paged.heads * paged.head_size) == 0, "q", "does not match the cache's heads");
  const Output to = Array(out, "out").matrix<float>(queries.rows, queries.columns);
  const PagedKeys keys{indices_below(pages, "pages", -1, pool.shape[0]),
                       indices_below(page_starts, "page starts", queries.rows, table.shape[0]),
                       Array(lengths, "lengths").vector<const int64_t>(queries.rows),
                       optional_floats(key_bias, "key bias", pool.shape[0] * kPageTokens)};
  launch_check(check_lengths, keys, queries.rows, table.shape[0]);
  launch(kernels.paged_attention, queries, paged, keys, to);
}

void gated_silu(const Kernels& kernels, Object x, Object out) {
  const Output to = Array(out, "out").matrix<float>();
  const Input from = Array(x, "x").matrix<const float>(to.rows, 2 * to.columns);
  launch(kernels.gated_silu, from, to);
}

void rotate_heads(const Kernels& kernels, Object x, Object turns, Object norm_weight, float epsilon,
                  Object out) {
  const Input from = Array(x, "x").matrix<const float>();
  const Input angles = Array(turns, "turns").matrix<const float>(from.rows);
  require(angles.columns % kHeadMultiple == 0 && from.columns % angles.columns == 0, "turns",
          "must be as long as a head, which is a multiple of 16 that divides the row");
  const float* weight = optional_floats(norm_weight, "norm weight", angles.columns);
  const Output to = Array(out, "out").matrix<float>(from.rows, from.columns);
  launch(kernels.rotate_heads, from, angles, weight, epsilon, to);
}

void depthwise(const Kernels& kernels, Object x, Object taps, Object out) {
  const Input from = Array(x, "x").matrix<const float>();
  const Input filter = Array(taps, "taps").matrix<const float>(-1, from.columns);
  require(filter.rows % 2 == 1, "taps", "must have a middle row");
  const Output to = Array(out, "out").matrix<float>(from.rows, from.columns);
  launch(kernels.depthwise, from, filter, to);
}

void relative_attention(const Kernels& kernels, Object q, Object k, Object v, Object positions,
                        Object position_bias, Object offsets, int64_t head_size, Object out) {
  const Input queries = Array(q, "q").matrix<const float>();
  const int64_t rows = queries.rows, columns = queries.columns;
  require(head_size > 0 && head_size % kHeadMultiple == 0 && columns % head_size == 0, "head size",
          "must be a multiple of 16 that divides the row");
  const Input keys = Array(k, "k").matrix<const float>(rows, columns);
  const Input values = Array(v, "v").matrix<const float>(rows, columns);
  const Input table = Array(positions, "positions").matrix<const float>(columns);
  const float* bias = Array(position_bias, "position bias").vector<const float>(columns);
  const Output to = Array(out, "out").matrix<float>(rows, columns);
  const auto [starts, sequences] = read_offsets(offsets, rows, table.columns / 2 - kSparePositions);
  launch(kernels.relative_attention, queries, keys, values, table, bias, starts, sequences, head_size, to);
}

Output whole_vectors(Object out) {
  const Output to = Array(out, "out").matrix<float>();
  require(to.columns % kHeadMultiple == 0, "out", "must have a width that 16 divides");
  return to;
}

void gated_depthwise(const Kernels& kernels, Object x, Object taps, Object bias, Object offsets, Object out) {
  const Output to = whole_vectors(out);
  const Input from = Array(x, "x").matrix<const float>(to.rows, 2 * to.columns);
  const Input filter = Array(taps, "taps").matrix<const float>(-1, to.columns);
  require(filter.rows % 2 == 1, "taps", "must have a middle row");
  const float* added = Array(bias, "bias").vector<const float>(to.columns);
  const auto [starts, sequences] = read_offsets(offsets, to.rows, to.rows);
  launch(kernels.gated_depthwise, from, filter, added, starts, sequences, to);
}

void halve(const Kernels& kernels, Object x, int64_t bins, Object filters, Object out) {
  const Output to = whole_vectors(out);
  const Input from = Array(x, "x").matrix<const float>(-1, to.columns);
  require(bins > 0 && bins % 2 == 0 && from.rows % bins == 0, "bins", "must be even and divide the rows");
  require(to.rows == (from.rows / bins + 1) / 2 * (bins / 2), "out", "has the wrong shape");
  const Input taps = Array(filters, "filters").matrix<const float>(kFilterRows, to.columns);
  launch(kernels.halve, from, bins, taps, to);
}

void halve_twice(const Kernels& kernels, Object features, Object first_filters, Object second_filters,
                 Object out) {
  const Output to = whole_vectors(out);
  const Input from = Array(features, "features").matrix<const float>();
  require(from.columns % 4 == 0, "features", "must have a width that 4 divides");
  require(to.rows == (from.rows + 3) / 4 * (from.columns / 4), "out", "has the wrong shape");
  const Input first = Array(first_filters, "first filters").matrix<const float>(kFilterRows, to.columns);
  const Input second = Array(second_filters, "second filters").matrix<const float>(kFilterRows, to.columns);
  launch(kernels.halve_twice, from, first, second, to);
}

void lstm_cell(const Kernels& kernels, Object gates, Object cell, Object out) {
  const Input before = Array(cell, "cell").matrix<const float>();
  require(before.columns % kHeadMultiple == 0, "cell", "must have a width that 16 divides");
  const Input sums = Array(gates, "gates").matrix<const float>(before.rows, 4 * before.columns);
  const Output to = Array(out, "out").matrix<float>(before.rows, 2 * before.columns);
  launch(kernels.lstm_cell, sums, before, to);
}

void bidirectional_lstm(const Kernels& kernels, Object gates, Object packed, int64_t steps, Object out) {
  const Output to = Array(out, "out").matrix<float>();
  require(to.columns % (2 * kHeadMultiple) == 0, "out", "must have a width that 32 divides");
  require(steps > 0 && to.rows % steps == 0, "steps", "must divide the rows");
  const Input inputs = Array(gates, "gates").matrix<const float>(to.rows, 4 * to.columns);
  const float* weights =
      Array(packed, "packed").vector<const float>(round_up(2 * to.columns, kernels.float_panel) * to.columns);
  launch(kernels.bidirectional_lstm, inputs, weights, steps, to);
}

void convolution(const Kernels& kernels, Object x, Object sources, Object packed, Object bias, bool relu,
                 Object residual, Object out) {
  const Input from = Array(x, "x").matrix<const float>();
  const Output to = Array(out, "out").matrix<float>();
  const auto table = Array(sources, "sources").matrix<const int64_t>(to.rows);
  const int64_t size = round_up(to.columns, kernels.convolution_panel) * table.columns * from.columns;
  const float* weights = Array(packed, "packed").vector<const float>(size);
  const float* added = Array(bias, "bias").vector<const float>(to.columns);
  const Input skipped =
      residual.is_none() ? Input{} : Array(residual, "residual").matrix<const float>(to.rows, to.columns);
  launch(kernels.convolution, from, table, weights, added, relu, skipped, to);
}

void meet_ranks(Object counters, int64_t rank, int64_t turn) {
  const Matrix<int64_t> lines = Array(counters, "counters").matrix<int64_t>();
  require(rank >= 0 && rank < lines.rows, "rank", "has no counter");
  nb::gil_scoped_release unlocked;
  meet(lines.data, lines.rows, lines.stride, rank, turn);
}

}  // namespace
}  // namespace stapes

NB_MODULE(_native, module) {
  using namespace stapes;
  // The kernel tables are static, and Python may hold them until it exits.
  nb::set_leak_warnings(false);
  const auto arg = nb::arg();
  const auto optional = nb::arg().none();

  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def_ro("int8_panel", &Kernels::int8_panel)
      .def_ro("float_panel", &Kernels::float_panel)
      .def_ro("convolution_panel", &Kernels::convolution_panel)
      .def("quantize_weight", quantize_weight)
      .def("pack_int8", pack_int8)
      .def("int8_linear", int8_linear)
      .def("quantize_rows", quantize_rows)
      .def("dequantize", dequantize)
      .def("float_linear", float_linear)
      .def("serial_float_linear", serial_float_linear)
      .def("lstm", lstm)
      .def("attention", attention, arg, arg, arg, arg, optional, optional, arg, arg, arg)
      .def("gated_silu", gated_silu)
      .def("rotate_heads", rotate_heads, arg, arg, optional, arg, arg)
      .def("depthwise", depthwise)
      .def("relative_attention", relative_attention)
      .def("gated_depthwise", gated_depthwise)
      .def("halve", halve)
      .def("halve_twice", halve_twice)
      .def("lstm_cell", lstm_cell)
      .def("bidirectional_lstm", bidirectional_lstm)
      .def("convolution", convolution, arg, arg, arg, arg, arg, optional, arg)
      .def("write_cache", write_cache)
      .def("paged_attention", paged_attention, arg, arg, arg, arg, arg, optional, arg);

  module.def("supported_kernels", [] {
    nb::list found;
    for (auto* next = supported_kernels(); *next; ++next)
      found.append(nb::cast(*next, nb::rv_policy::reference));
    return found;
  });
  nb::class_<Recording>(module, "Recording").def(nb::init<>()).def("record", record).def("replay", replay);
  module.def("share_threads_with", share_threads_with);
  module.def("meet", meet_ranks);
  module.def("thread_count", thread_count);
}
