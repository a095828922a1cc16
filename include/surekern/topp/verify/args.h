// The arguments of verify_draft, their checks, and the form in which kernels get them.
#pragma once

#include "surekern/topp/args.h"

namespace surekern {

/// The logits are (batch, n + 1, vocabulary), and each setting is one number, or one a sequence.
template <class T = void>
struct VerifyDraftArgs : DrawArgs<T> {
  AnyInput draft;  ///< (batch, n). A negative id ends a sequence's drafts.
  /// Optional: (batch, n, vocabulary), any float type. Without it, the drafts were chosen for certain.
  AnyInput draft_probs;
  PerRow<int64_t> draft_lens;  ///< Optional: from 0 to n.
  AnyOutput tokens;  ///< (batch, n + 1); int32 or int64. The accepted drafts, one more token, then -1.
  AnyOutput counts;  ///< (batch); int32 or int64.
};

namespace detail::topp {

inline constexpr Function kVerifyDraft{"verify_draft"};

template <class T, class Visit>
void for_each_field(const VerifyDraftArgs<T>& args, Function, Visit visit) {
  visit(input("logits"), args.logits);
  visit(integers("draft"), args.draft);
  visit(input("draft_probs"), args.draft_probs);
  visit(input("draft_lens").or_none(), args.draft_lens);
  for_each_filter(args, visit);
  visit(input("seed"), args.seed);
  visit(input("step"), args.step);
  visit(output("tokens"), args.tokens);
  visit(output("counts"), args.counts);
}

struct Drafts {
  Strided<2> ids, tokens;
  Strided<3> probs;
  Strided<1> lens, counts;
  int64_t sequences, most, common_len;

  /// -1 if it is out of range.
  SUREKERN_HOST_DEVICE int64_t len(int64_t sequence) const {
    const int64_t given = lens ? lens.integer(sequence) : common_len;
    return given >= 0 && given <= most ? given : -1;
  }

  /// Each position holds its draft if that is accepted, and otherwise another token. Keeps those up to the
  /// first of the second kind.
  SUREKERN_HOST_DEVICE void close(int64_t sequence) const {
    const int64_t drafted = len(sequence);
    int32_t count = 0;
    for (bool goes_on = drafted >= 0; goes_on;) {
      const int64_t token = tokens.integer(sequence, count);
      if (token < 0) break;
      goes_on = count < drafted && token == ids.integer(sequence, count);
      ++count;
    }
    for (int64_t position = count; position <= most; ++position) tokens.set_integer(-1, sequence, position);
    counts.set_integer(count, sequence);
  }
};

/// A row is one position of one sequence.
struct VerifyProblem : SamplingProblem {
  Drafts drafts;
};

template <class T>
Drafts drafts_of(const VerifyDraftArgs<T>& args, const Array& ids, const Array& lens) {
  const int64_t most = args.draft.shape[1];
  return {Strided<2>(ids),
          Strided<2>(args.tokens),
          Strided<3>(args.draft_probs),
          Strided<1>(lens),
          Strided<1>(args.counts),
          args.draft.shape[0],
          most,
          args.draft_lens.given ? args.draft_lens.number : most};
}

template <class T>
Status check_shapes(const VerifyDraftArgs<T>& args, Function) {
  const Dims& shape = args.logits.shape;
  SUREKERN_TRY(check_logits(args.logits));
  SUREKERN_TRY(check_axes("logits", args.logits, shape.rank() == 3 && shape[1] >= 1 && shape[1] <= INT32_MAX,
                          "(batch, drafts + 1, vocabulary)"));
  const Dims batch{shape[0]};
  SUREKERN_TRY(check_given("draft", args.draft));
  SUREKERN_TRY(check_integer("draft", args.draft));
  const char* const one_less = "the shape of the logits without their last position";
  SUREKERN_TRY(check_shape("draft", args.draft, Dims{shape[0], shape[1] - 1},
                           "the shape of the rows without their last position"));
  SUREKERN_TRY(check_float("draft_probs", args.draft_probs));
  SUREKERN_TRY(
      check_shape("draft_probs", args.draft_probs, Dims{shape[0], shape[1] - 1, shape[2]}, one_less));
  SUREKERN_TRY(check_count("draft_lens", args.draft_lens, batch, shape[1] - 1));
  SUREKERN_TRY(check_filters(args, batch));
  SUREKERN_TRY(check_randomness(args, batch));
  SUREKERN_TRY(check_integer_result("tokens", args.tokens, without_last(shape), "the shape of the rows"));
  return check_integer_result("counts", args.counts, batch, "the shape of the batch");
}

template <class T, class OnHost>
Status check_values(const VerifyDraftArgs<T>& args, Function function, OnHost on_host) {
  SUREKERN_TRY(check_values(static_cast<const FilterArgs<T>&>(args), function, on_host));
  const Array ids = on_host(args.draft), lens = on_host(args.draft_lens.array);
  SUREKERN_TRY(check_each_count("draft_lens", lens, args.draft.shape[1]));
  if (!ids || (args.draft_lens.array && !lens)) return {};
  const Drafts drafts = drafts_of(args, ids, lens);
  for (int64_t sequence = 0; sequence < drafts.sequences; ++sequence) {
    for (int64_t position = 0; position < drafts.len(sequence); ++position) {
      const int64_t id = drafts.ids.integer(sequence, position);
      if (id < 0) break;
      if (id >= args.logits.shape[2]) return wrong_id("draft", sequence, position, id, args.logits.shape[2]);
    }
  }
  return {};
}

template <class T, class Device, class Run>
Status run_checked(const VerifyDraftArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kVerifyDraft, device, [&] {
    VerifyProblem problem{};
    SamplingProblem::Sources arrays{};
    take_filters(args, problem, arrays);
    take_randomness(args, problem, arrays);
    // A sequence's setting serves each of its positions.
    Array repeated[SamplingProblem::kArrays];
    for (int number = SamplingProblem::kTemperature; number < SamplingProblem::kArrays; ++number) {
      if (count_of(arrays[number]->shape) == 1) continue;
      repeated[number] = *arrays[number];
      repeated[number].shape.push_back(args.logits.shape[1]);
      repeated[number].strides.push_back(0);
      arrays[number] = &repeated[number];
    }
    arrays[SamplingProblem::kOut] = &args.tokens;
    problem.drafts = drafts_of(args, args.draft, args.draft_lens.array);
    return run_on_rows<T>(problem, arrays, run);
  });
}

}  // namespace detail::topp
}  // namespace surekern
