// Draws one token from a row of logits, exactly and without sorting, on the CPU and on the GPU.
//
// The draw is an exponential race: each token gets a random time with its weight as the rate, and
// the earliest wins. For top-p, a winner that lies outside the nucleus is rejected, and the race is
// read again among the likelier tokens. The times stay the same, so the result is the winner within
// the nucleus, after 1 / top_p rounds on average and about ln(vocabulary) for the smallest top_p.
// Unlike a search in the running sum, a race rarely changes its winner when the logits are rounded
// differently, as they are in another batch.
#pragma once

#include <cfloat>

#include "sampling/problem.h"

namespace ortops::sampling {

constexpr int kRadixBits = 8;
constexpr int kRadix = 1 << kRadixBits;

// An integer that orders as the float does.
ORTOPS_SHARED uint32_t sort_key(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value + 0.f);  // the sum turns -0 into 0
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Orders tokens by a value, and of two with equal values puts the lower id higher.
using Rank = uint64_t;

ORTOPS_SHARED Rank rank_of(float value, int token) {
  return Rank{sort_key(value)} << 32 | ~static_cast<uint32_t>(token);
}

ORTOPS_SHARED int token_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// Output number `index` of the SplitMix64 generator that starts at `state`.
ORTOPS_SHARED uint64_t split_mix(uint64_t state, uint32_t index) {
  uint64_t z = state + (uint64_t{index} + 1) * 0x9E3779B97F4A7C15u;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
  z = (z ^ z >> 27) * 0x94D049BB133111EBu;
  return z ^ z >> 31;
}

// Above 0 and below 1.
ORTOPS_SHARED float uniform(uint64_t stream, int token) {
  const uint32_t bits = split_mix(stream, token) >> 32;
  return lesser((bits + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
}

// A Team is the threads that share a row. All of them call each function, and get the same result:
//   for_each(count, read, visit)  visit(read(i), i) for this thread's share of 0 .. count - 1
//   max(Rank), sum(Team::Sum)     over the threads
//   histogram(fill)               kRadix counts; fill(add) calls add(digit) for each item
template <class Team, Format kFormat>
class Sampler {
 public:
  ORTOPS_SHARED Sampler(const SampleProblem& problem, int row, Team& team)
      : p_(problem), row_(row), team_(team) {}

  ORTOPS_SHARED void run() {
    Rank best = 0;
    for_each([&](float logit, int token) { best = greater(best, rank_of(logit, token)); });
    int token = token_of(team_.max(best));
    max_logit_ = logit_of(token);

    // NaN if a logit is NaN or +inf, or if all are -inf.
    typename Team::Sum partial = 0;
    for_each([&](float logit, int) { partial += expf(logit - max_logit_); });
    const float log_total = logf(team_.sum(partial));
    const bool is_finite = log_total == log_total;

    if (is_finite && p_.temperature[row_] > 0) token = draw();
    if (team_.is_leader()) {
      p_.tokens[row_] = is_finite ? token : -1;
      p_.logprobs[row_] = logit_of(token) - max_logit_ - log_total;
    }
  }

 private:
  ORTOPS_SHARED int draw() {
    scale_ = lesser(1.f / p_.temperature[row_], FLT_MAX);
    const uint64_t stream = split_mix(split_mix(p_.seed[row_], 0), p_.position[row_]);
    const int top_k = p_.top_k[row_];
    const float top_p = p_.top_p[row_];

    uint32_t least_key = sort_key(-FLT_MAX);
    if (0 < top_k && top_k < p_.vocabulary) least_key = greater(least_key, kth_largest_key(top_k));
    Rank floor = Rank{least_key} << 32;
    if (!(top_p < 1)) return race(floor, stream);

    const float nucleus = top_p * weight_above(floor);
    while (true) {
      const int token = race(floor, stream);
      floor = rank_of(logit_of(token), token);
      const float likelier = weight_above(floor);
      if (likelier < nucleus || likelier == 0) return token;
    }
  }

  // A radix select, from the highest digit down.
  ORTOPS_SHARED uint32_t kth_largest_key(int k) {
    uint32_t key = 0, known = 0;
    for (int shift = 32 - kRadixBits; shift >= 0; shift -= kRadixBits) {
      const int* counts = team_.histogram([&](auto add) {
        for_each([&](float logit, int) {
          if ((sort_key(logit) & known) == key) add(sort_key(logit) >> shift & (kRadix - 1));
        });
      });
      uint32_t digit = kRadix - 1;
      while (counts[digit] < k) k -= counts[digit--];
      key |= digit << shift;
      known |= uint32_t{kRadix - 1} << shift;
    }
    return key;
  }

  // The winner among the tokens that rank above `floor`.
  ORTOPS_SHARED int race(Rank floor, uint64_t stream) {
    float best_speed = 0;  // the inverse of the time
    Rank best = 0;
    for_each([&](float logit, int token) {
      if (rank_of(logit, token) <= floor) return;
      const float weight = weight_of(logit), u = uniform(stream, token);
      if (weight < best_speed * u) return;  // -log(1 - u) >= u, so it cannot win
      const float speed = weight / -log1pf(-u);
      best_speed = greater(best_speed, speed);
      best = greater(best, rank_of(speed, token));
    });
    return token_of(team_.max(best));
  }

  ORTOPS_SHARED float weight_above(Rank floor) {
    typename Team::Sum partial = 0;
    for_each([&](float logit, int token) {
      if (rank_of(logit, token) > floor) partial += weight_of(logit);
    });
    return team_.sum(partial);
  }

  ORTOPS_SHARED float weight_of(float logit) const { return expf((logit - max_logit_) * scale_); }

  ORTOPS_SHARED float logit_of(int token) const {
    return load_float(kFormat, p_.logits, int64_t{row_} * p_.vocabulary + token);
  }

  template <class Visit>
  ORTOPS_SHARED void for_each(Visit visit) {
    team_.for_each(p_.vocabulary, [&](int token) { return logit_of(token); }, visit);
  }

  const SampleProblem& p_;
  const int row_;
  Team& team_;
  float max_logit_ = 0;
  float scale_ = 1;  // the inverse of the temperature
};

template <class Team>
ORTOPS_SHARED void sample_row(const SampleProblem& p, int row, Team team) {
  if (p.format == Format::kFloat32) Sampler<Team, Format::kFloat32>(p, row, team).run();
  if (p.format == Format::kFloat16) Sampler<Team, Format::kFloat16>(p, row, team).run();
  if (p.format == Format::kBFloat16) Sampler<Team, Format::kBFloat16>(p, row, team).run();
}

}  // namespace ortops::sampling
