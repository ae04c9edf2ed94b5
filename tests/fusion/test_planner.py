"""The planner on its own. A tape is written as its ops, each with the places that it reads."""

import random

import pytest

from mkldnn_bn._fusion import reasons
from mkldnn_bn._fusion.planner import (
    ANYTHING,
    AS_FACTOR,
    CAT,
    GATE,
    GIVEN,
    KNOWN_OP,
    LATER,
    LOOKS,
    NOW,
    WRITES,
    Activation,
    Add,
    Norm,
    Op,
    Stage,
    plan,
)

NORM = Norm(splits=True, can_be_prologue=True, takes_residual=True, saves_input=True, measures=True)
RELU, SILU = Activation(is_relu=True, can_be_epilogue=True), Activation()
CONV = Stage(takes_prologue=True, takes_residual=True, takes_epilogue=True, gains_with_norm=True)
POOL, SUM = Stage(takes_prologue=True, squeezes=True), Add(alike=True)
X = -1  # the place of the user's tensor


def schedule(*ops, uses=None, next_code=ANYTHING):
    """By default the last op's result is returned."""
    uses = {len(ops) - 1: NOW} if uses is None else uses
    tape = [
        Op(facts, tuple(each % (len(ops) + 1) for each in inputs), uses.get(place, 0))
        for place, (facts, *inputs) in enumerate(ops)
    ]
    return plan((*tape, Op(GIVEN, (), LATER)), next_code)


def steps(*ops, **options):
    return [(step.action, step.result) for step in schedule(*ops, **options).steps]


def test_norm_between_two_stages_has_no_step():
    first, second = schedule((CONV, X), (NORM, 0), (SILU, 1), (CONV, 2)).steps
    assert (first.stage, first.reader, first.chain) == (0, 1, None)
    assert (second.stage, second.chain.norm, second.chain.activation) == (3, 1, 2)


def test_stage_that_touches_no_norm_runs_as_written():
    found = schedule((CONV, X), (RELU, 0))
    assert [step.action for step in found.steps] == ["as_written"] * 2
    assert found.obstacles == ((0, reasons.ALONE),)


@pytest.mark.parametrize("measures", [True, False])
def test_relu_is_an_epilogue_if_the_norm_measures(measures):
    found = steps((CONV, X), (RELU, 0), (NORM._replace(measures=measures), 1))
    before = [("run_stage", 1)] if measures else [("run_stage", 0), ("as_written", 1)]
    assert found == [*before, ("write", 2)]


def test_value_with_two_readers_is_written_once():
    found = schedule((NORM, X), (CONV, 0), (CONV, 0), uses={1: NOW, 2: LATER})
    assert [step.action for step in found.steps] == ["write", "as_written", "as_written"]
    assert (0, reasons.USED_ELSEWHERE) in found.obstacles


BLOCKS = [(NORM, X), (SUM, 0, X), (RELU, 1), (CONV, 2), (NORM, 3), (SUM, 4, 2)]


def test_next_stage_applies_a_residual_add():
    assert steps(*BLOCKS) == [("run_stage", 3), ("write", 5)]


def test_blocks_output_that_the_user_may_get_is_written():
    assert steps(*BLOCKS, uses={2: LATER, 5: NOW})[0] == ("write", 2)


@pytest.mark.parametrize(("activation", "first"), [(RELU, "prepare"), (SILU, "write")])
def test_two_norms_join_unless_backward_needs_the_term(activation, first):
    ops = [(NORM, X), (NORM, X), (Add(alike=True, joins=True), 0, 1), (activation, 2)]
    assert steps(*ops) == [("prepare", 0), (first, 1), ("write", 3)]


def test_statistics_are_updated_in_the_order_of_the_calls():
    ops = [(NORM, X), (NORM, X), (CONV, 1), (CONV, 0)]
    assert steps(*ops, uses={2: LATER, 3: NOW})[0] == ("prepare", 0)


def test_synchronised_norm_does_not_wait_for_another_op():
    shared = NORM._replace(communicates=True)
    found = schedule((shared, X), (CONV, X), (SUM, 0, 1))
    assert [step.result for step in found.steps] == [0, 1, 2]
    assert (0, reasons.SYNCHRONISED) in found.obstacles


@pytest.mark.parametrize("next_code", [KNOWN_OP, LOOKS, WRITES, ANYTHING])
@pytest.mark.parametrize("source", [0, X])
@pytest.mark.parametrize("splits", [True, False])
def test_norm_waits_unless_the_next_code_could_tell(splits, source, next_code):
    ops = [(CONV, X), (Norm(splits=splits), source)]
    most = KNOWN_OP if not splits else LOOKS if source == X else WRITES
    found = schedule(*ops, uses={1: LATER}, next_code=next_code)
    assert found.waiting == ((1,) if next_code <= most else ())


def test_squeeze_reads_a_norm_that_waits_for_its_gate():
    found = schedule(
        (NORM, X), (SILU, 0), (POOL, 1), uses={1: AS_FACTOR, 2: NOW}, next_code=KNOWN_OP
    )
    assert ([step.action for step in found.steps], found.waiting) == (
        ["prepare", "run_stage"],
        (0, 1),
    )
    (step,) = schedule((NORM, X), (SILU, 0), (GATE, 1, X), (CONV, 2)).steps
    assert (step.stage, step.gate) == (3, 2)


def test_pooled_value_that_the_user_may_get_is_written():
    ops = [(NORM, X), (SILU, 0), (POOL, 1)]
    assert steps(*ops, uses={1: LATER, 2: NOW}, next_code=KNOWN_OP)[0] == ("write", 1)


@pytest.mark.parametrize("reads_parts", [True, False])
def test_concatenation_is_built_unless_its_norm_reads_parts(reads_parts):
    found = schedule((CAT,), (NORM._replace(reads_parts=reads_parts), 0), (CONV, 1)).steps
    assert [step.in_parts for step in found] == ([True] if reads_parts else [False, False])


def random_op(draw, ops):
    def source():
        return draw.choice([X, *range(len(ops)), *[len(ops) - 1] * 6])

    kind = draw.choice([Norm, Norm, Activation, Add, Stage, Stage])
    facts = kind(
        *[draw.random() < (0.05 if f == "communicates" else 0.7) for f in kind._fields[:-1]]
    )
    return (facts, source(), source()) if kind is Add else (facts, source())


def test_every_step_finds_its_inputs_and_every_value_in_use_is_stored_or_waits():
    for seed in range(2000):
        draw, ops = random.Random(seed), []
        for _ in range(draw.randint(1, 9)):
            ops.append(random_op(draw, ops))
        uses = {draw.randrange(len(ops)): use for use in (LATER, LATER, NOW)}
        found = schedule(*ops, uses=uses, next_code=draw.randrange(4))
        stored = {X}
        for step in found.steps:
            chain = step.chain
            first = chain.norm if chain else step.result if step.stage is None else step.stage
            assert set(ops[first][1:]) <= stored, seed
            if chain and chain.term is not None and not chain.has_branch:
                assert chain.term in stored | {len(ops)}, seed
            stored |= set() if step.action == "prepare" else {step.result}
            stored |= {chain.end} if chain and chain.add is not None else set()
        for place, use in uses.items():
            assert place in stored or (use == LATER and place in found.waiting), seed
