// The table of update rules. Each is written once, for every processor.
//
// Highway compiles code once per instruction set, so this file has no include guard and no
// namespace: a kernel includes it inside its own, after common/optim/step.h, with GRADKV_RULE_FN
// defined as its function qualifiers. `Math` supplies a number type V (a SIMD vector or a float)
// with + - * /, and:
//   V Splat(float)
//   V Sqrt(V)
//   V IfLess(V a, V b, V yes, V no)   `no` if either is NaN
//   V IfEqual(V a, V b, V yes, V no)  likewise
//
// A rule is a struct with:
//   kSlots    a bit for each slot of state that it may use
//   Name      for each struct of settings that it serves, in gradkv/optimizer.h
//   Prepare   for each of those: fills in the Step for step number t, counted from 1
//   Apply     returns an element's new weight, and updates its state
//
// torch.optim's rules follow its order of operations. Nothing is fused or approximated, so every
// processor gives the same bits.

#include "common/optim/terms-inl.h"

// The rules come after the terms that they are made of.
#include "common/optim/rules/adagrad-inl.h"
#include "common/optim/rules/adam-inl.h"
#include "common/optim/rules/lion-inl.h"
#include "common/optim/rules/mxnet-inl.h"
#include "common/optim/rules/rmsprop-inl.h"
#include "common/optim/rules/sgd-inl.h"
#include "common/optim/rules/sum-inl.h"

template <class... Row>
struct RuleTable {};
using Rules = RuleTable<SumRule, AverageRule, SgdRule, RmsPropRule, AdamRule, AdaGradRule,
                        MxnetRule, LionRule>;
