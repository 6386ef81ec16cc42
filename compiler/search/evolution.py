"""The default strategy: surrogate-guided evolution with asynchronous successive halving.

New networks get a short run, and the most promising are promoted to a full one. Late in a search
with a time limit, a full run may have more epochs than the spec's default.
"""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from math import ceil, exp, log
from random import Random

import numpy as np
from attrs import Factory, define

from tcc.compiler.elaborate.expand import Choices
from tcc.compiler.search.features import Features, Floats, extract_features
from tcc.compiler.search.pareto import span_front
from tcc.compiler.search.proposal import Position, ProposalContext, TimeWindow
from tcc.compiler.search.space import (
    Architecture,
    SearchSpace,
    mutate_block,
    perturb_choices,
    recombine_choices,
)
from tcc.compiler.search.surrogate import Prediction, predict_scores
from tcc.compiler.search.trials import (
    SHORT_EPOCH_FRACTION,
    History,
    Trial,
    TrialRecord,
    rank_records,
)

HALVING_FACTOR = 3  # children per promotion, in a search by generations
# Fractions of the time limit: sampling, then evolution, then only promotions and extensions.
SAMPLING_END, EVOLUTION_END = 0.2, 0.6
CHILD_TIME_FRACTION = 0.8  # of the workers' time until EVOLUTION_END; the rest is for promotions
MAX_SHORT_FRACTION = 0.15  # of the time limit, for one short run
MIN_SHORT_SPEEDUP = 1.5  # a child skips a short run that would save less time
MIN_EPOCH_RATIO, MAX_EPOCH_RATIO = 1.5, 3.0  # of an extension's epochs to the default
RANDOM_TRIAL_COUNT = 18  # before the surrogate is used, unless SAMPLING_END comes first
MAX_SAMPLE_DRAWS = 8  # a random trial is the costliest of up to this many networks
CANDIDATE_COUNT = 24  # newly sampled for each child
MAX_POOL_SIZE = 400  # of earlier candidates, which a search with a time limit screens again
PARENT_COUNT = 6
RANDOM_CANDIDATE_FRACTION = 0.4
FRONT_CHILD_FRACTION = 0.15  # of children, which get a random limit on cycles below the budget
FRONT_PROMOTION_INTERVAL = 2
TIME_EXPONENT = 0.5  # at 1, the gain per second, few large networks would be tried
MAX_SURROGATE_RECORDS = 400  # half the best, and half the latest


@define
class Evolution:
    space: SearchSpace
    _networks: dict[str, Architecture] = Factory(dict)  # of the records, by key
    _features: dict[str, Features] = Factory(dict)  # of the records and the pool, by key
    _pool: dict[str, Architecture] = Factory(dict)
    _is_exhausted: bool = False

    def count_trials(self, generation: int) -> int:
        """Return the number of children, plus that of the promotions that follow them."""
        child_count = self.space.spec.search.children
        return child_count + (ceil(child_count / HALVING_FACTOR) if generation else 0)

    def is_dependency(self, earlier: Position, position: Position, is_timed: bool) -> bool:
        return not is_timed and earlier <= (position[0] - 1, position[1])

    def propose_trial(self, context: ProposalContext) -> Trial | None:
        settings, window = self.space.spec.search, context.window
        child, promotion = self._propose_child, self._propose_promotion
        extension = partial(promotion, can_extend=True)
        progress = window.elapsed_seconds / window.limit_seconds if window else 0.0
        if window is None or (settings.generations and progress < EVOLUTION_END):
            stages = [promotion, child] if context.position[1] >= settings.children else [child]
        elif progress >= EVOLUTION_END:
            stages = [extension, child]
        elif _is_promotion_due(context, window):
            stages = [promotion, child, extension]
        else:
            stages = [child, promotion, extension]
        return next(filter(None, (propose(context) for propose in stages)), None)

    def _propose_child(self, context: ProposalContext) -> Trial | None:
        """Return a short run of the most promising new network, or a full one if it is cheap."""
        rng, window = context.create_rng(self.space.spec.train.seed), context.window
        if self._is_exhausted or (window and window.available_seconds < window.times.setup_seconds):
            return None
        records = _select_examples(context.results)
        is_random = not records or _is_sampling(context)
        candidates = [] if is_random else self._sample_candidates(context, rng)
        child = self._select_child(context, candidates, rng) if candidates else None
        if not (child := child or self._sample_costly_network(context, rng)):
            self._is_exhausted = True
            return None
        if window is None:
            return Trial(child, "short", *context.position)
        if records and not window.has_time_for(child, SHORT_EPOCH_FRACTION):
            return None
        short_seconds = window.predict_seconds(child, SHORT_EPOCH_FRACTION)
        is_cheap = window.predict_seconds(child) < MIN_SHORT_SPEEDUP * short_seconds
        if window.times.run_seconds and is_cheap and window.has_time_for(child):
            return Trial(child, "full", *context.position)
        max_seconds = min(MAX_SHORT_FRACTION * window.limit_seconds, window.available_seconds)
        return Trial(child, "short", *context.position, max_seconds=max_seconds)

    def _sample_costly_network(self, context: ProposalContext, rng: Random) -> Architecture | None:
        """Return a new random network, biased towards the budget, which few uniform samples use."""
        if not (first := self.space.find_feasible(context.seen_keys, rng)):
            return None
        draws = range(rng.randrange(MAX_SAMPLE_DRAWS))
        others = (self.space.sample_feasible(dict, context.seen_keys, rng, 2) for _ in draws)
        return max([first, *filter(None, others)], key=lambda network: network.usage.cycles)

    def _sample_candidates(self, context: ProposalContext, rng: Random) -> list[Architecture]:
        """Return new feasible networks: random ones, and variations of the best and the front."""
        records = _select_network_records(context.results)
        means = self._predict_scores(context, list(map(self._get_network, records))).means
        best = [records[index] for index in np.argsort(-means, kind="stable")[:PARENT_COUNT]]
        parents = best + span_front(records, means.tolist(), PARENT_COUNT // 2)

        def propose_choices() -> Choices:
            if rng.random() < RANDOM_CANDIDATE_FRACTION:
                return {}
            parent, mate = (self._get_network(rng.choice(parents)).candidate for _ in range(2))
            if (draw := rng.random()) < 0.25:
                return recombine_choices(parent, mate, rng)
            return (perturb_choices if draw < 0.7 else mutate_block)(parent, rng)

        pool = self._pool if context.window else {}  # a resumed search could not restore it
        for _ in range(CANDIDATE_COUNT):
            if network := self.space.sample_feasible(propose_choices, context.seen_keys, rng, 1):
                pool[network.key] = network
        for key in [*list(pool)[:-MAX_POOL_SIZE], *(pool.keys() & context.seen_keys)]:
            pool.pop(key, None)
            self._features.pop(key, None)
        return list(pool.values())

    def _select_child(
        self, context: ProposalContext, candidates: Sequence[Architecture], rng: Random
    ) -> Architecture:
        if rng.random() >= FRONT_CHILD_FRACTION:
            return candidates[int(self._compute_gains(context, candidates).argmax())]
        cycles = np.array([max(network.usage.cycles, 1) for network in candidates])
        max_cycles = exp(rng.uniform(log(cycles.min()), log(np.median(cycles))))
        # Far below the incumbent, expected improvement would select the least known network.
        means = self._predict_scores(context, candidates).means
        return candidates[int(np.where(cycles <= max_cycles + 1, means, -np.inf).argmax())]

    def _propose_promotion(
        self, context: ProposalContext, can_extend: bool = False
    ) -> Trial | None:
        """Return the most promising full run, or that of a network that spans the front."""
        failed_keys = {record.key for record in context.results if record.outcome.failure}
        records = [
            record
            for record in _select_network_records(context.results)
            if record.key not in failed_keys
        ]
        networks, window = list(map(self._get_network, records)), context.window
        trained_keys = {key for key, _ in context.full_runs}
        runs = [
            (record, 1.0)
            for record, network in zip(records, networks, strict=True)
            if record.key not in trained_keys
            # The first full run gets fewer epochs if necessary.
            and (not window or not trained_keys or window.has_time_for(network))
        ]
        is_front_due = (len(context.full_runs) + 1) % FRONT_PROMOTION_INTERVAL == 0
        if runs and is_front_due and (can_extend or not window):  # until then, the front changes
            means = self._predict_scores(context, networks).means.tolist()
            front = span_front(records, means, self.space.spec.search.finalists - 1)
            if record := next((record for record in front if (record, 1.0) in runs), None):
                return Trial(self._get_network(record), "full", *context.position)
        if can_extend and trained_keys:
            runs += self._list_extensions(context, records)
        if not runs:
            return None
        networks = [self._get_network(record) for record, _ in runs]
        if rank_records(context.results, "full"):
            gains = self._compute_gains(context, networks, [ratio for _, ratio in runs])
        else:  # the incumbent is itself a candidate
            gains = self._predict_scores(context, networks).means
        record, ratio = runs[int(gains.argmax())]
        epochs = int(record.outcome.default_epochs * ratio) if ratio > 1 else None
        return Trial(self._get_network(record), "full", *context.position, epochs)

    def _list_extensions(
        self, context: ProposalContext, records: History
    ) -> list[tuple[TrialRecord, float]]:
        """Return the networks that may train longer, with the multiple of the epochs that fits."""
        train, window = self.space.spec.train, context.window
        if window is None or train.epochs or train.decay != "one_cycle":
            return []
        extended_keys = {key for key, epochs in context.full_runs if epochs}
        extensions = []
        for record in records:
            cycles, seconds = record.estimated.cycles, window.available_seconds
            ratio = window.times.compute_epoch_ratio(record.key, cycles, seconds)
            is_new = record.key not in extended_keys
            if is_new and record.outcome.default_epochs and ratio >= MIN_EPOCH_RATIO:
                extensions.append((record, min(ratio, MAX_EPOCH_RATIO)))
        return extensions

    def _compute_gains(
        self,
        context: ProposalContext,
        networks: Sequence[Architecture],
        epoch_ratios: Sequence[float] | None = None,
    ) -> Floats:
        """Return each network's expected improvement, discounted by its training time."""
        gains = self._predict_scores(context, networks, epoch_ratios).expected_gains
        if (window := context.window) is None:
            return gains
        seconds = map(window.predict_seconds, networks, epoch_ratios or repeat(1.0))
        return np.asarray(gains / (1 + np.array(list(seconds))) ** TIME_EXPONENT)

    def _predict_scores(
        self,
        context: ProposalContext,
        networks: Sequence[Architecture],
        epoch_ratios: Sequence[float] | None = None,
    ) -> Prediction:
        records = _select_examples(context.results)
        record_features = [self._get_features(self._get_network(record)) for record in records]
        features = list(map(self._get_features, networks))
        return predict_scores(records, record_features, features, epoch_ratios)

    def _get_network(self, record: TrialRecord) -> Architecture:
        if record.key not in self._networks:
            self._networks[record.key] = self.space.rebuild_network(record.choices)
        return self._networks[record.key]

    def _get_features(self, network: Architecture) -> Features:
        """Return the features of `network`, which depend on its choices as well as its key."""
        if network.key not in self._networks and network.key not in self._pool:
            return extract_features(network)
        if network.key not in self._features:
            self._features[network.key] = extract_features(network)
        return self._features[network.key]


def _is_sampling(context: ProposalContext) -> bool:
    window = context.window
    is_early = window is None or window.elapsed_seconds < SAMPLING_END * window.limit_seconds
    return is_early and len(context.results) < RANDOM_TRIAL_COUNT


def _is_promotion_due(context: ProposalContext, window: TimeWindow) -> bool:
    """Return whether children have had their time. Promotions reveal the bias of short runs."""
    first_runs = {record.key: record for record in reversed(context.results) if not record.is_final}
    child_seconds = sum(record.outcome.seconds for record in first_runs.values())
    allowed_seconds = CHILD_TIME_FRACTION * window.elapsed_seconds * window.worker_count
    return not _is_sampling(context) and child_seconds > allowed_seconds


def _select_network_records(history: History) -> list[TrialRecord]:
    """Return one of the surrogate's examples for each network."""
    return list({record.key: record for record in _select_examples(history)}.values())


def _select_examples(history: History) -> list[TrialRecord]:
    """Return the successful short and full runs, for the surrogate."""
    records = [
        record
        for record in history
        if record.depth in ("short", "full") and not record.outcome.failure
    ]
    half = MAX_SURROGATE_RECORDS // 2
    return sorted(records[:-half], key=lambda record: -record.score)[:half] + records[-half:]
