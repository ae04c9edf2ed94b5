"""Decides what fuses. It turns a tape's signature into a schedule, and touches no tensor.

A value is known by its *place* on the tape. Each fusion is one pattern, a method of `_Planner`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import grouping, reasons

# What the planner is told about each kind of op. `kind` keeps two of these from being equal.


class Norm(NamedTuple):
    splits: bool = False  # it can update its statistics now, and write its output later
    prepared: bool = False  # it has done the first of those
    can_be_prologue: bool = False
    takes_residual: bool = False  # also as a prologue
    has_activation: bool = False  # one that the layer was built with
    saves_input: bool = False  # stock's backward needs it too, so later code may not change it
    measures: int = 0  # the moments of its input that it would use, if any
    reads_parts: bool = False  # it can take a concatenation that is never built
    transposes: bool = False  # it makes NCHW of channels-last, which the copying stage can do
    communicates: bool = False  # with other ranks
    is_slow_alone: bool = False  # with nothing to fuse, torch's own op is the faster
    kind: str = "norm"


class Activation(NamedTuple):
    is_relu: bool = False
    can_be_epilogue: bool = False  # its derivative can be told from its output
    is_learned: bool = False
    kind: str = "activation"


class Add(NamedTuple):
    """At least one of its two inputs is a norm."""

    alike: bool = False  # they have one layout. Otherwise the sum has the first one's.
    joins: bool = False  # both are norms, which one pass can apply
    kind: str = "add"


class Stage(NamedTuple):
    takes_prologue: bool = False
    takes_residual: bool = False
    takes_epilogue: bool = False
    gains_with_norm: bool = False  # by measuring for a norm, if it has no prologue
    gains_alone: bool = False
    squeezes: bool = False  # it is a global pool
    has_ambiguous_layout: bool = False  # its output is both contiguous and channels-last
    weight_mib: int = 0
    kind: str = "stage"


class Kind(NamedTuple):
    kind: str


GATE = Kind("gate")  # the product of a value and one factor for each of its samples and channels
CAT = Kind("cat")
GIVEN = Kind("given")  # a tensor that exists already

# Who may use a value, besides the ops on the tape: no code, later code but only as a factor of a
# product, later code in any way, and the code that runs next.
NOBODY, AS_FACTOR, LATER, NOW = range(4)
# What runs once the schedule is done, from the least harmful on: one of torch's ops that we know,
# code that may look at running statistics, code that may change any tensor within its reach, and
# code that we do not follow.
KNOWN_OP, LOOKS, WRITES, ANYTHING = range(4)


class Op(NamedTuple):
    facts: Any
    inputs: tuple[int, ...] = ()
    use: int = NOBODY


Signature = tuple[tuple[Any, tuple[int, ...], int], ...]  # the fields of each `Op`


class Chain(NamedTuple):
    """The places of `activation(norm(x) + term)`, as far as the code goes."""

    norm: int
    end: int
    add: int | None = None
    term: int | None = None
    has_branch: bool = False  # the term is a second norm, which the same pass applies
    activation: int | None = None


# The actions. The third runs a stage, or if there is none the copying stage.
PREPARE, WRITE, RUN_STAGE, AS_WRITTEN = "prepare", "write", "run_stage", "as_written"


class Step(NamedTuple):
    action: str
    result: int
    chain: Chain | None = None
    gate: int | None = None
    stage: int | None = None  # if the result is another place, that is its epilogue
    reader: int | None = None  # the norm for which the stage measures
    in_parts: bool = False  # the chain's input is a concatenation that is not built
    owns_input: bool = False  # nothing else can use or change the step's first input
    owns_term: bool = False


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    ends_run: tuple[bool, ...]  # for each step, whether it is the last of a run
    last_uses: tuple[tuple[int, ...], ...]  # for each step, the places that no later one names
    waiting: tuple[int, ...]  # the ops that stay on the tape
    obstacles: tuple[tuple[int, str], ...]  # why ops fused no further. "" leaves it to the caller.


def plan(ops: Signature, next_code: int) -> Schedule:
    """The ops come in the order that they were written, and after them the given tensors."""
    return _Planner(tuple(map(Op._make, ops)), next_code).schedule()


class _Planner:
    def __init__(self, ops: tuple[Op, ...], next_code: int) -> None:
        self.ops, self.next_code = ops, next_code
        self.readers: list[list[int]] = [[] for _ in ops]
        for place, op in enumerate(ops):
            for source in op.inputs:
                self.readers[source].append(place)
        # A rank with a hook runs the code as it was written. Were the other ranks to run any op
        # later than that, their collectives would pair with the wrong ones.
        self.keeps_order = any(op.facts.kind == "norm" and op.facts.communicates for op in ops)
        # Each op runs as written until a pattern gives its place another step, or none.
        self.steps: list[Step | None] = [
            None if op.facts.kind == "given" else self.as_written(place)
            for place, op in enumerate(ops)
        ]
        self.waiting: list[int] = []
        self.obstacles: list[tuple[int, str]] = []

    def schedule(self) -> Schedule:
        chains = [self.chain(place) for place in self.places_of("norm")]
        branches = [chain.term for chain in chains if chain.has_branch]
        for chain in chains:
            if chain.norm not in branches:
                self.place_chain(chain)
        for place in self.places_of("stage"):
            self.place_stage(place)
        steps = tuple(step for step in self.steps if step is not None)
        last_uses = _last_uses(steps, len(self.ops))
        ends = self.run_ends(steps)
        ends_run = tuple(index in ends for index in range(len(steps)))
        waiting, obstacles = tuple(sorted(self.waiting)), tuple(self.obstacles)
        return Schedule(steps, ends_run, last_uses, waiting, obstacles)

    def run_ends(self, steps: tuple[Step, ...]) -> set[int]:
        if self.keeps_order:
            return set(range(len(steps)))
        flows = []
        for index, step in enumerate(steps):
            chain = step.chain or Chain(step.result, step.result)
            branch = chain.term if chain.has_branch else None
            members = (chain.norm, chain.add, branch, step.gate, step.stage, step.result)
            reads = [
                place for each in members if each is not None for place in self.ops[each].inputs
            ]
            makes = {step.result, *[chain.end] * (chain.add is not None)}
            mib = 0 if step.stage is None else self.facts(step.stage).weight_mib
            if step.action != PREPARE:
                flows.append(grouping.Flow(index, step.action != AS_WRITTEN, reads, makes, mib))
        kept = {place for place in range(len(self.ops)) if not self.is_private(place)}
        return grouping.run_ends(
            flows, kept.union(*(self.ops[each].inputs for each in self.waiting))
        )

    # Questions about the tape.

    def places_of(self, kind: str) -> list[int]:
        return [place for place, op in enumerate(self.ops) if op.facts.kind == kind]

    def facts(self, place: int | None) -> Any:
        """An absent activation is the identity, which has none of an activation's traits."""
        return Activation() if place is None else self.ops[place].facts

    def is_private(self, place: int | None) -> bool:
        """No code can reach it but the tape's."""
        return place is None or self.ops[place].use == NOBODY

    def only_reader(self, place: int, kind: str) -> int | None:
        readers = self.readers[place]
        if not self.is_private(place) or len(readers) != 1 or self.facts(readers[0]).kind != kind:
            return None
        return readers[0] if readers[0] == place + 1 or not self.keeps_order else None

    def as_written(self, place: int) -> Step:
        inputs = self.ops[place].inputs
        owns = bool(inputs) and self.is_private(inputs[0]) and len(self.readers[inputs[0]]) == 1
        return Step(AS_WRITTEN, place, owns_input=owns)

    # Patterns: what follows a norm.

    def chain(self, norm: int) -> Chain:
        chain = Chain(norm, norm)
        if (add := self.sum_after(norm)) is not None:
            left, right = self.ops[add].inputs
            if norm == left or (self.facts(add).alike and self.sum_after(left) is None):
                chain = Chain(norm, add, add, right if norm == left else left)
        activation = self.only_reader(chain.end, "activation")
        if activation is not None and not self.facts(norm).has_activation:
            chain = chain._replace(end=activation, activation=activation)
        if chain.term is None or not (self.facts(add).joins and self.ends_plainly(chain)):
            return chain
        return chain._replace(has_branch=self.sum_after(chain.term) is not None)

    def sum_after(self, place: int) -> int | None:
        facts = self.facts(place)
        is_bare_norm = facts.kind == "norm" and not facts.has_activation
        return self.only_reader(place, "add") if is_bare_norm else None

    def ends_plainly(self, chain: Chain) -> bool:
        """The backward of any other activation would read the term that was added."""
        return chain.activation is None or bool(self.facts(chain.activation).is_relu)

    # Patterns: who applies a chain. Each gives the steps that do, or None.

    def as_prologue(self, chain: Chain) -> list[Step] | None:
        """Its one reader is a stage."""
        stage = self.only_reader(chain.end, "stage")
        if chain.add is not None or stage is None or not self.facts(stage).takes_prologue:
            return None
        return [Step(RUN_STAGE, stage, chain, stage=stage)]

    def as_residual_prologue(self, chain: Chain) -> list[Step] | None:
        """It ends a residual block. The stage that reads it first stores it for the others.

        That stage's own share of the stored tensor's gradient never passes through autograd, so no
        code of the user's may get that tensor.
        """
        readers = self.readers[chain.end]
        if chain.add is None or chain.has_branch or not (readers and self.is_private(chain.end)):
            return None
        stage = self.facts(readers[0])
        fits = self.facts(chain.add).alike and self.ends_plainly(chain) and not self.keeps_order
        if not (fits and stage.kind == "stage" and stage.takes_residual):
            return None
        step = Step(RUN_STAGE, readers[0], chain, stage=readers[0])
        return [step] if self.facts(chain.norm).takes_residual else None

    def as_squeeze_and_excite(self, chain: Chain) -> list[Step] | None:
        """Only global pools and gates read it. Its gate may be yet to come.

        The pools' gradients pass it by, so no code of the user's may get it later.
        """
        readers = self.readers[chain.end]
        if chain.add is not None or not readers or self.keeps_order:
            return None
        awaits_gate = self.ops[chain.end].use == AS_FACTOR and self.can_wait(chain)
        if not (self.is_private(chain.end) or awaits_gate):
            return None
        steps = []
        for place in readers:
            facts = self.facts(place)
            if facts.kind == "stage" and facts.squeezes and facts.takes_prologue:
                steps.append(Step(RUN_STAGE, place, chain, stage=place))
            elif facts.kind != "gate":
                return None
            elif (stage := self.only_reader(place, "stage")) and self.facts(stage).takes_prologue:
                steps.append(Step(RUN_STAGE, stage, chain, place, stage))
            else:
                steps.append(Step(RUN_STAGE, place, chain, place))
        return steps

    def in_stages(self, chain: Chain) -> list[Step] | None:
        """A stage saves the norm's input in place of its output."""
        norm, (source,) = self.facts(chain.norm), self.ops[chain.norm].inputs
        if not norm.can_be_prologue or self.facts(chain.activation).is_learned:
            return None
        if not (norm.saves_input or self.is_private(source)):
            return None
        steps = self.as_prologue(chain) or self.as_residual_prologue(chain)
        steps = steps or self.as_squeeze_and_excite(chain)
        if steps is None and norm.transposes and chain.add is None and not self.stays(chain):
            return [Step(RUN_STAGE, chain.end, chain)]
        return steps

    def can_wait(self, chain: Chain) -> bool:
        """Whether it can stay on the tape while the next code runs."""
        if self.ops[chain.end].use in (NOBODY, NOW) or self.next_code == ANYTHING:
            return False
        if self.keeps_order or self.facts(chain.activation).is_learned:
            return False
        if self.next_code == KNOWN_OP:
            return True
        reads = [*self.ops[chain.norm].inputs, chain.term]
        if chain.term is not None and chain.has_branch:
            reads += self.ops[chain.term].inputs
        is_safe = self.next_code == LOOKS or all(self.is_private(each) for each in reads)
        return is_safe and bool(self.facts(chain.norm).splits)

    def stays(self, chain: Chain) -> bool:
        """Nothing has read it yet, and its activation or its gate may be yet to come."""
        norm = self.facts(chain.norm)
        is_open = norm.prepared or (chain.activation is None and not norm.has_activation)
        return is_open and not self.readers[chain.end] and self.can_wait(chain)

    def is_better_as_written(self, chain: Chain) -> bool:
        norm, (source,) = self.facts(chain.norm), self.ops[chain.norm].inputs
        is_alone = chain.end == chain.norm and self.facts(source).kind != "stage"
        return is_alone and norm.is_slow_alone and not norm.prepared

    def place_chain(self, chain: Chain) -> None:
        (source,) = self.ops[chain.norm].inputs
        norms = [chain.norm, *([chain.term] if chain.has_branch and chain.term is not None else [])]
        members = [each for each in (*norms, chain.add, chain.activation) if each is not None]
        steps = self.in_stages(chain)
        stores = steps is not None and steps[0].result == chain.end
        waits = self.stays(chain) if steps is None else not (stores or self.is_private(chain.end))
        if steps is None and not waits and self.is_better_as_written(chain):
            self.obstacles.append((chain.norm, reasons.SMALL_SAMPLES))
            return
        if steps is None:
            owns = {"owns_input": self.is_private(source), "owns_term": self.is_private(chain.term)}
            steps = [] if waits else [Step(WRITE, chain.end, chain, **owns)]
        for place in (*members, *[step.gate for step in steps if step.gate is not None]):
            self.steps[place] = None
        self.waiting += members if waits else []
        if not waits:
            self.obstacles.append((chain.norm, self.obstacle(chain)))

        # Statistics are updated in the order that the layers were called in.
        at_once = not waits and len(steps) == 1 and not chain.has_branch
        between = range(chain.norm + 1, steps[0].result) if at_once else ()
        if not at_once or any(each not in (*members, steps[0].gate) for each in between):
            for place in norms:
                if self.facts(place).splits:
                    self.steps[place] = Step(PREPARE, place)
        elif self.reads_parts(steps[0], chain):
            self.steps[source], steps = None, [steps[0]._replace(in_parts=True)]
        for step in steps:
            self.steps[step.result] = step

    def reads_parts(self, step: Step, chain: Chain) -> bool:
        """The norm's input is a concatenation that only this stage needs."""
        (source,) = self.ops[chain.norm].inputs
        if step.stage is None or step.gate is not None or chain.add is not None:
            return False
        is_cat = self.facts(source).kind == "cat" and self.only_reader(source, "norm") is not None
        return is_cat and bool(self.facts(chain.norm).reads_parts)

    def obstacle(self, chain: Chain) -> str:
        readers, use = self.readers[chain.end], self.ops[chain.end].use
        if len(readers) + (use != NOBODY) > 1:
            return reasons.USED_ELSEWHERE
        if use == NOW or (not readers and self.next_code == ANYTHING):
            return ""
        if self.keeps_order and readers != [chain.end + 1]:
            return reasons.SYNCHRONISED
        if not readers:
            return reasons.EXPOSED
        is_term = self.facts(readers[0]).kind == "add"
        return reasons.WRITTEN if is_term else reasons.goes_to("a convolution, pool or product")

    # Patterns: what follows a stage.

    def place_stage(self, place: int) -> None:
        """It measures its output if only a norm reads that, with at most an epilogue in between."""
        facts, step = self.facts(place), self.steps[place]
        assert step is not None
        epilogue = self.only_reader(place, "activation") if facts.takes_epilogue else None
        result = epilogue if epilogue and self.facts(epilogue).can_be_epilogue else place
        reader = self.only_reader(result, "norm")
        gains = facts.gains_alone or (facts.gains_with_norm and reader is not None)
        if step.action == AS_WRITTEN and not gains:
            self.obstacles.append((place, reasons.ALONE))
            return
        if reader is not None and self.facts(reader).measures:
            self.steps[result], step = None, step._replace(result=result)
        self.steps[place] = step._replace(action=RUN_STAGE, stage=place, reader=reader)


def _last_uses(steps: tuple[Step, ...], count: int) -> tuple[tuple[int, ...], ...]:
    """A place that no step names is reached through its readers, and goes with the first step."""
    last = [0] * count
    for index, step in enumerate(steps):
        chain = step.chain or Chain(step.result, step.result)
        named = (chain.norm, chain.end, chain.term, chain.activation, step.gate, step.stage)
        for place in (*named, step.result, step.reader):
            if place is not None:
                last[place] = index
    places: list[list[int]] = [[] for _ in steps]
    for place, index in enumerate(last if steps else ()):
        places[index].append(place)
    return tuple(tuple(each) for each in places)
