// The kernels against plain loops, with no Python, so that this runs under an emulator or a sanitiser.
// Prints "<instruction set> passed" for each set that does.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels.h"

using namespace stapes;
using Floats = std::vector<float>;

static std::mt19937 generator;

static Floats random_floats(int64_t count, float spread = 1) {
  Floats values(count);
  std::normal_distribution<float> normal(0, spread);
  for (float& value : values) value = normal(generator);
  return values;
}

static void expect_near(const char* what, double found, double wanted, double tolerance) {
  if (std::abs(found - wanted) <= tolerance) return;
  std::printf("%s: found %g, wanted %g\n", what, found, wanted);
  std::exit(1);
}

static int64_t round_up(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}
static double gelu(double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }
static int hadamard(int64_t i, int64_t j) { return __builtin_parityll(i & j & 127) ? -1 : 1; }

// After rotation, the first rows are flat or spiked, which takes sums and pairs to their limits.
static Floats hostile_rows(int64_t rows, int64_t columns) {
  Floats x = random_floats(rows * columns);
  for (int64_t r = 0; r < std::min<int64_t>(rows, 4); ++r)
    for (int64_t c = 0; c < columns; ++c)
      x[r * columns + c] = (r % 2 ? -1 : 1) * (r < 2 ? c % 128 == 0 : c % 2 == 0);
  return x;
}

static void check_linear(const Kernels& kernels, int64_t rows, int64_t inputs, int64_t outputs,
                         bool normalize) {
  const int64_t padded = round_up(inputs, kRotationBlock);
  const Floats x = hostile_rows(rows, inputs), weight = hostile_rows(outputs, inputs), ones(inputs, 1);
  const Floats bias = random_floats(outputs), residual = random_floats(rows * outputs);
  const Input input{x.data(), rows, inputs, inputs};
  const Prologue prologue{normalize, 1e-5f, ones.data()};
  const Epilogue epilogue{bias.data(), Activation::gelu, {residual.data(), rows, outputs, outputs}};

  std::vector<int8_t> values(rows * padded), plain(outputs * padded);
  std::vector<int8_t> packed(round_up(outputs, kernels.int8_panel) * padded);
  Floats row_scales(rows), scales(outputs), fused(rows * outputs), apart(rows * outputs),
      floats(rows * outputs);
  kernels.quantize_rows(input, prologue, {values.data(), rows, padded, padded}, row_scales.data());
  kernels.quantize_weight({weight.data(), outputs, inputs, inputs}, ones.data(),
                          {plain.data(), outputs, padded, padded}, scales.data());
  kernels.pack_int8({plain.data(), outputs, padded, padded}, packed.data());
  kernels.int8_linear(input, prologue, packed.data(), scales.data(), epilogue,
                      {fused.data(), rows, outputs, outputs});

  const int64_t panel = kernels.float_panel;
  Floats panels(round_up(outputs, panel) * inputs);
  for (int64_t o = 0; o < outputs; ++o)
    for (int64_t c = 0; c < inputs; ++c)
      panels[(o / panel * inputs + c) * panel + o % panel] = weight[o * inputs + c];
  kernels.float_linear(input, panels.data(), Storage::float32, epilogue,
                       {floats.data(), rows, outputs, outputs});

  // Cutting a float's low half off leaves a bfloat16, so both storages must then give the same bits.
  std::vector<uint16_t> halves(panels.size());
  for (size_t i = 0; i < panels.size(); ++i) {
    uint32_t bits;
    std::memcpy(&bits, &panels[i], 4);
    halves[i] = bits >> 16, bits &= 0xffff0000;
    std::memcpy(&panels[i], &bits, 4);
  }
  Floats wide(rows * outputs), narrow(rows * outputs);
  kernels.float_linear(input, panels.data(), Storage::float32, epilogue,
                       {wide.data(), rows, outputs, outputs});
  kernels.float_linear(input, halves.data(), Storage::bfloat16, epilogue,
                       {narrow.data(), rows, outputs, outputs});
  for (int64_t i = 0; i < rows * outputs; ++i) expect_near("float_linear in bfloat16", narrow[i], wide[i], 0);

  std::vector<int32_t> sums(rows * outputs);
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = &x[r * inputs];
    double mean = 0, variance = 0;
    for (int64_t c = 0; c < inputs; ++c) mean += normalize * row[c] / double(inputs);
    for (int64_t c = 0; c < inputs; ++c) variance += std::pow(row[c] - mean, 2) / inputs;
    for (int64_t c = 0; c < padded; ++c) {
      double rotated = 0;
      for (int64_t i = c / 128 * 128; i < std::min(c / 128 * 128 + 128, inputs); ++i)
        rotated += hadamard(i, c) * (row[i] - mean) / (normalize ? std::sqrt(variance + 1e-5) : 1);
      expect_near("quantize_rows", values[r * padded + c], rotated / row_scales[r], 0.501);
    }
    for (int64_t o = 0; o < outputs; ++o) {
      const int64_t at = r * outputs + o;
      double product = 0;
      for (int64_t c = 0; c < inputs; ++c) product += double(row[c]) * weight[o * inputs + c];
      for (int64_t c = 0; c < padded; ++c) sums[at] += values[r * padded + c] * plain[o * padded + c];
      const double rounded = double(sums[at]) * row_scales[r] * scales[o];
      if (!normalize)
        expect_near("quantize_weight", rounded, product, 0.02 * std::abs(product) + 0.1 * std::sqrt(padded));
      expect_near("int8_linear", fused[at], gelu(rounded + bias[o]) + residual[at], 1e-3);
      expect_near("float_linear", floats[at], gelu(product + bias[o]) + residual[at], 1e-3);
    }
  }
  kernels.dequantize({sums.data(), rows, outputs, outputs}, row_scales.data(), scales.data(), epilogue,
                     {apart.data(), rows, outputs, outputs});
  for (int64_t i = 0; i < rows * outputs; ++i) expect_near("dequantize", apart[i], fused[i], 0);
}

static void check_attention(const Kernels& kernels, int64_t length, int64_t heads, int64_t size) {
  const int64_t width = heads * size, count = length * width;
  const Floats q = random_floats(count), k = random_floats(count), v = random_floats(count);
  const Floats bias = random_floats(length);
  const auto rows = [&](const Floats& x) { return Input{x.data(), length, width, width}; };

  Floats wanted(count), found(count);
  for (int64_t at = 0; at < count; at += size) {
    double total = 0;
    std::vector<double> sums(size);
    for (int64_t key = 0; key < length; ++key) {
      double score = 0;
      for (int64_t d = 0; d < size; ++d) score += q[at + d] * k[key * width + at % width + d];
      const double weight = std::exp(score / std::sqrt(size) + bias[key]);
      for (int64_t d = 0; d < size; ++d) sums[d] += weight * v[key * width + at % width + d];
      total += weight;
    }
    for (int64_t d = 0; d < size; ++d) wanted[at + d] = sums[d] / total;
  }
  const Output out{found.data(), length, width, width};
  const int64_t offsets[] = {0, length};
  const SharedKeys none;
  for (auto [attend, tolerance] : {std::pair{kernels.attention, 1e-4},
                                   {kernels.attention_16_bit, 3e-3},
                                   {kernels.attention_8_bit, 5e-2}}) {
    std::fill(found.begin(), found.end(), NAN);
    attend(rows(q), {rows(k), rows(v), bias.data()}, none, offsets, 1, size, out);
    for (int64_t i = 0; i < count; ++i) expect_near("attention", found[i], wanted[i], tolerance);

    // The first half as a sequence, to which the rest are shared keys.
    const int64_t half[] = {0, (length + 1) / 2};
    const KeyRows all{rows(k), rows(v), bias.data()};
    std::fill(found.begin(), found.end(), NAN);
    attend(rows(q), all, {all, half + 1}, half, 1, size, out);
    for (int64_t i = 0; i < half[1] * width; ++i) expect_near("shared keys", found[i], wanted[i], tolerance);
  }

  const int64_t page_count = round_up(length, kPageTokens) / kPageTokens;
  std::vector<int64_t> pages, slots, starts(length, 0), lengths(length, length);
  Floats paged_bias(page_count * kPageTokens, NAN);
  for (int64_t p = page_count; p-- > 0;) pages.push_back(p);
  for (int64_t i = 0; i < length; ++i) {
    slots.push_back(pages[i / kPageTokens] * kPageTokens + i % kPageTokens);
    paged_bias[slots[i]] = bias[i];
  }
  for (auto [storage, bytes, tolerance] : {std::tuple{Storage::float32, 4, 1e-4},
                                           {Storage::float16, 2, 5e-3},
                                           {Storage::bfloat16, 2, 4e-2},
                                           {Storage::int8, 1, 5e-2}}) {
    const int64_t page_stride = 2 * heads * kPageTokens * (size + (storage == Storage::int8 ? 4 : 0));
    std::vector<uint8_t> pool(page_count * page_stride * bytes, 0xff);  // NaN in every format
    const PagedCache cache{pool.data(), storage, page_stride, heads, size};
    kernels.write_cache(rows(k), rows(v), slots.data(), cache);
    std::fill(found.begin(), found.end(), NAN);
    kernels.paged_attention(rows(q), cache, {pages.data(), starts.data(), lengths.data(), paged_bias.data()},
                            out);
    for (int64_t i = 0; i < count; ++i) expect_near("paged_attention", found[i], wanted[i], tolerance);
  }
}

#ifdef EMULATE_AVX512
namespace stapes {
extern const Kernels avx512_kernels;
const Kernels* const* supported_kernels() {
  static const Kernels* const only[] = {&avx512_kernels, nullptr};
  return only;
}
}  // namespace stapes
#endif

static void check_lstm(const Kernels& kernels, int64_t steps, int64_t width) {
  const int64_t panel = kernels.float_panel;
  const Floats gates = random_floats(steps * 4 * width, 3), weight = random_floats(4 * width * width, 0.1);
  Floats packed(round_up(4 * width, panel) * width), state = random_floats(2 * width), out(steps * width);
  for (int64_t o = 0; o < 4 * width; ++o)
    for (int64_t c = 0; c < width; ++c)
      packed[(o / panel * width + c) * panel + o % panel] = weight[o * width + c];
  std::vector<double> wanted(state.begin(), state.end());
  kernels.lstm({gates.data(), steps, 4 * width, 4 * width}, packed.data(), {state.data(), 2, width, width},
               {out.data(), steps, width, width});

  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  for (int64_t step = 0; step < steps; ++step) {
    std::vector<double> sums(gates.begin() + step * 4 * width, gates.begin() + (step + 1) * 4 * width);
    for (int64_t i = 0; i < 4 * width * width; ++i) sums[i / width] += weight[i] * wanted[i % width];
    for (int64_t i = 0; i < width; ++i) {
      double& cell = wanted[width + i];
      cell = sigmoid(sums[width + i]) * cell + sigmoid(sums[i]) * std::tanh(sums[2 * width + i]);
      wanted[i] = sigmoid(sums[3 * width + i]) * std::tanh(cell);
      expect_near("lstm", out[step * width + i], wanted[i], 1e-4);
    }
  }
  for (int64_t i = 0; i < 2 * width; ++i) expect_near("lstm state", state[i], wanted[i], 1e-4);
}

// Each sequence and direction against the single LSTM, which has been checked against plain loops.
static void check_bidirectional_lstm(const Kernels& kernels, int64_t sequences, int64_t width) {
  const int64_t steps = 5, rows = sequences * steps, size = round_up(4 * width, kernels.float_panel) * width;
  const Floats gates = random_floats(rows * 8 * width, 3), packed = random_floats(2 * size, 0.1);
  Floats out(rows * 2 * width), wanted(width);
  kernels.bidirectional_lstm({gates.data(), rows, 8 * width, 8 * width}, packed.data(), steps,
                             {out.data(), rows, 2 * width, 2 * width});
  for (int64_t run = 0; run < 2 * sequences; ++run) {
    Floats state(2 * width);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t backward = run % 2, row = run / 2 * steps + (backward ? steps - 1 - step : step);
      kernels.lstm({&gates[(2 * row + backward) * 4 * width], 1, 4 * width, 4 * width},
                   &packed[backward * size], {state.data(), 2, width, width},
                   {wanted.data(), 1, width, width});
      for (int64_t i = 0; i < width; ++i)
        expect_near("bidirectional_lstm", out[(2 * row + backward) * width + i], wanted[i], 1e-5);
    }
  }
}

static void check_convolution(const Kernels& kernels, int64_t rows, int64_t inputs, int64_t outputs) {
  const int64_t taps = 3, panel = kernels.convolution_panel, depth = taps * inputs;
  const Floats x = random_floats(7 * inputs), packed = random_floats(round_up(outputs, panel) * depth);
  const Floats bias = random_floats(outputs), residual = random_floats(rows * outputs);
  std::vector<int64_t> sources(rows * taps);
  for (int64_t& source : sources) source = int64_t(generator() % 9) - 1;
  Floats out(rows * outputs);
  kernels.convolution({x.data(), 7, inputs, inputs}, {sources.data(), rows, taps, taps}, packed.data(),
                      bias.data(), true, {residual.data(), rows, outputs, outputs},
                      {out.data(), rows, outputs, outputs});
  for (int64_t at = 0; at < rows * outputs; ++at) {
    const int64_t row = at / outputs, o = at % outputs;
    double sum = bias[o] + residual[at];
    for (int64_t i = 0; i < depth; ++i)
      if (const int64_t source = sources[row * taps + i / inputs]; source >= 0 && source < 7)
        sum += x[source * inputs + i % inputs] * packed[(o / panel * depth + i) * panel + o % panel];
    expect_near("convolution", out[at], std::max(sum, 0.0), 1e-4);
  }
}

static void check_rowwise(const Kernels& kernels, int64_t rows, int64_t size) {
  const int64_t width = 2 * size, half = size / 2;
  const Floats x = random_floats(rows * width, 3), turns = random_floats(rows * size),
               gain = random_floats(size);
  const Floats taps = random_floats(5 * width);
  const Input input{x.data(), rows, width, width};
  Floats gated(rows * size), rotated(rows * width), convolved(rows * width);
  kernels.gated_silu(input, {gated.data(), rows, size, size});
  kernels.rotate_heads(input, {turns.data(), rows, size, size}, gain.data(), 1e-6f,
                       {rotated.data(), rows, width, width});
  kernels.depthwise(input, {taps.data(), 5, width, width}, {convolved.data(), rows, width, width});
  for (int64_t at = 0; at < rows * width; ++at) {
    const int64_t row = at / width, column = at % width, i = column % size, partner = (i + half) % size;
    if (column < size)
      expect_near("gated_silu", gated[row * size + column], x[at] / (1 + std::exp(-x[at])) * x[at + size],
                  1e-4);
    double squares = 0, sum = 0;
    for (int64_t d = 0; d < size; ++d) squares += x[at - i + d] * x[at - i + d];
    const double sine = turns[row * size + half + i % half] * (i < half ? -1 : 1);
    const double turned =
        x[at] * gain[i] * turns[row * size + i % half] + x[at - i + partner] * gain[partner] * sine;
    expect_near("rotate_heads", rotated[at], turned / std::sqrt(squares / size + 1e-6), 1e-4);
    for (int64_t tap = 0; tap < 5; ++tap)
      if (row + tap >= 2 && row + tap - 2 < rows)
        sum += taps[tap * width + column] * x[at + (tap - 2) * width];
    expect_near("depthwise", convolved[at], sum, 1e-4);
  }
}

static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

static void check_relative_attention(const Kernels& kernels, int64_t length, int64_t size) {
  const int64_t middle = length + kSparePositions, columns = 2 * middle + 1, offsets[] = {0, length};
  const Floats q = random_floats(length * size), k = random_floats(length * size);
  const Floats v = random_floats(length * size), positions = random_floats(size * columns);
  const Floats bias = random_floats(size);
  const auto rows = [&](const Floats& x) { return Input{x.data(), length, size, size}; };
  Floats out(length * size);
  kernels.relative_attention(rows(q), rows(k), rows(v), {positions.data(), size, columns, columns},
                             bias.data(), offsets, 1, size, {out.data(), length, size, size});
  for (int64_t i = 0; i < length; ++i) {
    std::vector<double> sums(size);
    double total = 0;
    for (int64_t j = 0; j < length; ++j) {
      double score = 0;
      for (int64_t d = 0; d < size; ++d)
        score += q[i * size + d] * k[j * size + d] +
                 (q[i * size + d] + bias[d]) * positions[d * columns + middle + j - i];
      const double weight = std::exp(score / std::sqrt(size));
      total += weight;
      for (int64_t d = 0; d < size; ++d) sums[d] += weight * v[j * size + d];
    }
    for (int64_t d = 0; d < size; ++d)
      expect_near("relative_attention", out[i * size + d], sums[d] / total, 1e-4);
  }
}

// `x` has one channel, or as many as the filters.
static Floats halved(const Floats& x, int64_t frames, int64_t bins, const Floats& filters) {
  const int64_t channels = filters.size() / kFilterRows, inputs = x.size() / (frames * bins);
  Floats out;
  for (int64_t t = 0; t < frames; t += 2)
    for (int64_t f = 0; f < bins; f += 2)
      for (int64_t c = 0; c < channels; ++c) {
        double sum = filters[9 * channels + c];
        for (int64_t tap = 0; tap < 9; ++tap) {
          const int64_t down = t + tap / 3 - 1, across = f + tap % 3 - 1;
          if (down >= 0 && down < frames && across >= 0)
            sum += filters[tap * channels + c] * x[(down * bins + across) * inputs + c % inputs];
        }
        out.push_back(sum);
      }
  return out;
}

static void check_stem(const Kernels& kernels, int64_t frames) {
  constexpr int64_t kBins = 16, kChannels = 32;
  const int64_t inner_frames = (frames + 1) / 2;
  const Floats features = random_floats(frames * kBins), first = random_floats(kFilterRows * kChannels);
  const Floats second = random_floats(kFilterRows * kChannels);
  const auto rows = [](const Floats& x) {
    return Input{x.data(), int64_t(x.size()) / kChannels, kChannels, kChannels};
  };
  Floats inner = halved(features, frames, kBins, first);
  for (float& value : inner) value = std::max(value, 0.0f);
  const Floats wanted = halved(inner, inner_frames, kBins / 2, second);
  Floats found(wanted.size());
  const Output out{found.data(), rows(found).rows, kChannels, kChannels};
  kernels.halve(rows(inner), kBins / 2, rows(second), out);
  for (size_t i = 0; i < found.size(); ++i) expect_near("halve", std::exchange(found[i], 0), wanted[i], 1e-4);
  kernels.halve_twice({features.data(), frames, kBins, kBins}, rows(first), rows(second), out);
  for (size_t i = 0; i < found.size(); ++i) expect_near("halve_twice", found[i], wanted[i], 1e-4);
}

static void check_gates(const Kernels& kernels, int64_t rows, int64_t width) {
  const int64_t offsets[] = {0, rows};
  const Floats x = random_floats(rows * 4 * width, 3), cell = random_floats(rows * width);
  const Floats taps = random_floats(9 * width), bias = random_floats(width);
  const auto part = [&](int64_t row, int64_t index, int64_t c) { return x[(4 * row + index) * width + c]; };
  Floats convolved(rows * width), state(rows * 2 * width);
  kernels.gated_depthwise({x.data(), rows, 2 * width, 4 * width}, {taps.data(), 9, width, width}, bias.data(),
                          offsets, 1, {convolved.data(), rows, width, width});
  kernels.lstm_cell({x.data(), rows, 4 * width, 4 * width}, {cell.data(), rows, width, width},
                    {state.data(), rows, 2 * width, 2 * width});
  for (int64_t at = 0; at < rows * width; ++at) {
    const int64_t row = at / width, c = at % width;
    double sum = bias[c];
    for (int64_t from = std::max<int64_t>(row - 4, 0); from < std::min(row + 5, rows); ++from)
      sum += taps[(from - row + 4) * width + c] * part(from, 0, c) * sigmoid(part(from, 1, c));
    expect_near("gated_depthwise", convolved[at], sum * sigmoid(sum), 1e-4);
    const double kept =
        sigmoid(part(row, 1, c)) * cell[at] + sigmoid(part(row, 0, c)) * std::tanh(part(row, 2, c));
    expect_near("lstm_cell", state[2 * row * width + c], sigmoid(part(row, 3, c)) * std::tanh(kept), 1e-4);
    expect_near("lstm_cell's cell", state[(2 * row + 1) * width + c], kept, 1e-4);
  }
}

int main() {
  for (auto* kernels = supported_kernels(); *kernels; ++kernels) {
    for (int64_t rows = 1; rows <= 13; ++rows)
      check_linear(**kernels, rows, 128 + 73 * (rows % 2), 9 * rows, rows % 3);
    for (int64_t rows : {1, 2, 3, 29}) check_linear(**kernels, rows, 128, 1100, false);
    check_linear(**kernels, 205, 256, 70, false);
    check_linear(**kernels, 7, 1280, 330, false);
    for (int64_t length : {1, 17, 64, 131}) check_attention(**kernels, length, 2, 64);
    check_attention(**kernels, 70, 1, 80);
    for (int64_t width : {16, 128}) check_lstm(**kernels, 9, width);
    for (int64_t sequences : {1, 9}) check_bidirectional_lstm(**kernels, sequences, 32);
    for (int64_t rows : {1, 13, 70}) check_convolution(**kernels, rows, rows % 12, 59 - rows % 11);
    for (int64_t size : {16, 48, 128}) check_rowwise(**kernels, size / 4 - 3, size);
    for (int64_t length : {1, 7, 33, 70}) check_relative_attention(**kernels, length, length % 2 ? 48 : 128);
    for (int64_t frames : {1, 2, 5, 12, 27}) check_stem(**kernels, frames);
    for (int64_t rows : {1, 11}) check_gates(**kernels, rows, 16 * rows);
    std::printf("%s passed\n", (*kernels)->name);
  }
}
