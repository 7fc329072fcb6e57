"""Mutation testing: apply each mutation to a copy of the source, and check that a test kills it.

Usage: python tools/mutants.py [NAME_REGEX]

The digest tests detect any change of output, so no mutant selects them.
"""

import argparse
import compileall
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import NamedTuple
from xml.etree import ElementTree

PROJECT_ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 600


class Mutant(NamedTuple):
    name: str
    source_path: str  # relative to src/isorand
    pattern: str  # literal text that occurs exactly once in the source file
    replacement: str
    test_id: str  # "file::function", relative to tests
    keyword_expression: str = ""  # for pytest's -k, to select among the function's parameters


class MutationError(Exception):
    """The mutant is neither killed nor a survivor, because its pattern or selection is invalid."""


BOUNDS_TESTS = "core/distributions/test_support_bounds.py"
CATEGORICAL_TESTS = "core/operations/test_categorical.py"
CURAND_TESTS = "curand/test_nvidia_conformance.py"
DISCRETE_TESTS = "core/distributions/test_discrete_exactness.py"
EXTREME_VALUE_TESTS = "core/distributions/test_extreme_values.py"
FIT_TESTS = "statistical/test_goodness_of_fit.py"
KERNEL_CACHE_TESTS = "core/backends/test_kernel_cache.py"
MULTIVARIATE_TESTS = "core/operations/test_multivariate.py"
PERMUTATION_TESTS = "core/operations/test_permutation.py"
PHILOX_TESTS = "core/engines/test_philox.py"
PLAN_CACHE_TESTS = "core/dispatch/test_plan_cache.py"
POSITION_TESTS = "reproducibility/test_position_invariance.py"
QMC_TESTS = "qmc/test_engines.py"
REJECTION_TESTS = "core/distributions/test_rejection.py"
TOKEN_TESTS = "core/operations/test_tokens.py"

MUTANTS = [
    # Continuous distributions
    Mutant(
        "gamma-acceptance-test",
        "_core/distributions/gamma.py",
        "log1p_remainder(t) * 3",
        "log1p_remainder(t) * 2.9",
        f"{REJECTION_TESTS}::test_gamma",
    ),
    Mutant(
        "gamma-squeeze",
        "_core/distributions/gamma.py",
        "math.sqrt(12)",
        "math.sqrt(13)",
        f"{REJECTION_TESTS}::test_gamma",
    ),
    Mutant(
        "gamma-reused-sign-bit",
        "_core/distributions/normal.py",
        "spare_bits), spare_bits << 1",
        "spare_bits), spare_bits",
        f"{REJECTION_TESTS}::test_acceptance_uniform_is_independent_of_proposal_sign",
    ),
    Mutant(
        "gamma-small-shape-exponent",
        "_core/distributions/gamma.py",
        "(-0.5 / maximum",
        "(-0.502 / maximum",
        f"{FIT_TESTS}::test_regime_fits_distribution",
        "gamma and 0.01",
    ),
    Mutant(
        "ziggurat-wedge",
        "_core/distributions/ziggurat.py",
        "top - bottom, bottom",
        "top - bottom, top",
        f"{REJECTION_TESTS}::test_ziggurat_wedges",
    ),
    Mutant(
        "ziggurat-tail",
        "_core/distributions/ziggurat.py",
        "u * envelope * top",
        "u * top",
        f"{FIT_TESTS}::test_tail_beyond_lookup_tables",
        "float64",
    ),
    Mutant(
        "normal-tail-threshold",
        "_core/distributions/normal.py",
        "< MIN_TABLE_INPUT,",
        "< MIN_TABLE_INPUT / 2,",
        f"{FIT_TESTS}::test_tail_beyond_lookup_tables",
        "normal and float32",
    ),
    Mutant(
        "uniform-tail-refinement",
        "_core/engines/uniform_conversion.py",
        "signed_word ^ (signed_word >> 31)",
        "signed_word * (signed_word >> 31 | 1)",
        f"{EXTREME_VALUE_TESTS}::test_float32_normal_tail_exceeds_32_bit_resolution",
    ),
    Mutant(
        "vonmises-acceptance-test",
        "_core/distributions/vonmises.py",
        "(-PRECISION_OFFSET / 2)",
        "(-PRECISION_OFFSET / 2.1)",
        f"{REJECTION_TESTS}::test_von_mises",
    ),
    Mutant(
        "vonmises-squeeze",
        "_core/distributions/vonmises.py",
        "1 / 2, -1 / 6]",
        "1 / 2, -1 / 9]",
        f"{REJECTION_TESTS}::test_von_mises_squeeze_is_below_acceptance_bound",
    ),
    Mutant(
        "wald-root-selection",
        "_core/distributions/wald.py",
        "u.sample_exact_value() * (d + 1)",
        "u.sample_exact_value() * d",
        f"{REJECTION_TESTS}::test_wald",
    ),
    Mutant(
        "truncated-normal-acceptance-test",
        "_core/distributions/truncated_normal.py",
        "deviation * deviation * 0.5",
        "deviation * deviation * 0.4",
        f"{FIT_TESTS}::test_regime_fits_distribution",
        "truncated and 9 and float64",
    ),
    Mutant(
        "noncentral-chisquare-shift",
        "_core/distributions/noncentral_chisquare.py",
        "exponential(context) * 2",
        "exponential(context) * 1.98",
        f"{FIT_TESTS}::test_regime_fits_distribution",
        "noncentral_chisquare and float64",
    ),
    Mutant(
        "gumbel-tail",
        "_core/distributions/gumbel.py",
        "exponential(context))",
        "exponential(context) + 1e-4)",
        f"{FIT_TESTS}::test_regime_fits_distribution",
        "gumbel",
    ),
    # Discrete distributions
    Mutant(
        "zipf-squeeze",
        "_core/distributions/zipf.py",
        "(1 / 24)",
        "(1 / 32)",
        f"{REJECTION_TESTS}::test_zipf",
    ),
    Mutant(
        "discrete-envelope",
        "_core/distributions/discrete/rejection.py",
        "= 1.14, 0.9,",
        "= 1.12, 0.9,",
        f"{DISCRETE_TESTS}::test_pmf_is_between_squeeze_and_envelope",
        "16384",
    ),
    Mutant(
        "discrete-quantile-error-bound",
        "_core/distributions/discrete/expansion.py",
        "rr * r, 0.015,",
        "rr * r, 0.0015,",
        f"{DISCRETE_TESTS}::test_words_adjacent_to_cdf_steps",
        "poisson",
    ),
    Mutant(
        "device-function-ramps-too-steep",
        "_core/distributions/discrete/search.py",
        "_get_bits(8 * _MIN_SLOPE)",
        "_get_bits(256 * _MIN_SLOPE)",
        f"{DISCRETE_TESTS}::test_words_adjacent_to_cdf_steps",
        "cpu",
    ),
    Mutant(
        "shared-search-integer-ramp-sum",
        "_core/distributions/discrete/search.py",
        "estimate != square_sum.get_value()",
        "estimate != floor(estimate)",
        f"{DISCRETE_TESTS}::test_fractional_ramps_that_sum_to_an_integer",
        "cpu",
    ),
    Mutant(
        "guide-table-cell-boundary",
        "_core/kernels/guide_table.py",
        "(cdf_value - _CDF_MARGIN)",
        "(cdf_value - _CDF_MARGIN) + 1",
        f"{DISCRETE_TESTS}::test_guide_table_output_matches_inverse_cdf",
        "poisson",
    ),
    Mutant(
        "geometric-error-bound",
        "_core/distributions/geometric.py",
        "scale * 4e-6, scale * 6e-7",
        "scale * 4e-8, scale * 6e-9",
        f"{DISCRETE_TESTS}::test_words_adjacent_to_geometric_cdf_steps",
    ),
    Mutant(
        "lemire-rejection-threshold",
        "_core/distributions/integers.py",
        "low >= compute_threshold()",
        "low > compute_threshold()",
        f"{PHILOX_TESTS}::test_lemire_rejection_threshold_is_exact",
    ),
    Mutant(
        "bernoulli-tie",
        "_core/distributions/bernoulli.py",
        "word < digit",
        "word <= digit",
        f"{PHILOX_TESTS}::test_bernoulli_compares_every_bit_of_p",
    ),
    # Counter layout, indexing and the DSL
    Mutant(
        "reused-primary-word",
        "_core/engines/sampling_context.py",
        "(self._primary_word_count - 1)",
        "((self._primary_word_count - 1) % 4)",
        f"{PHILOX_TESTS}::test_words_are_not_reused",
    ),
    Mutant(
        "reused-retry-block",
        "_core/engines/sampling_context.py",
        "self._call_site_count += 1",
        "self._call_site_count = 0",
        f"{PHILOX_TESTS}::test_words_are_not_reused",
    ),
    Mutant(
        "retry-block-shared-by-positions",
        "_core/engines/counter_layout.py",
        "self.stream, self.position, attempt",
        "self.stream, self.position >> 1, attempt",
        f"{PHILOX_TESTS}::test_words_are_not_reused",
    ),
    Mutant(
        "child-stream-high-index-word",
        "_core/engines/counter_layout.py",
        "index >> 32, domain",
        "index >> 33, domain",
        f"{PHILOX_TESTS}::test_children_derive_from_parent_philox_block",
    ),
    Mutant(
        "ars-key-schedule",
        "_core/engines/ars.py",
        "(i * x % 2**64 for x in increments)",
        "(i * x % 2**63 for x in increments)",
        "core/engines/test_ars.py::test_compiled_blocks_match_published_vectors",
    ),
    Mutant(
        "plan-cache-key-engine",
        "_core/dispatch/call.py",
        "spec.check, spec.engine,",
        "spec.check,",
        "reproducibility/test_ars_engine.py::test_engines_do_not_share_cached_plans",
    ),
    Mutant(
        "shard-start-alignment",
        "_core/operations/indexing.py",
        "(alignment + start) % group_size",
        "start % group_size",
        f"{POSITION_TESTS}::test_column_shard_at_every_alignment_preserves_adjacent_elements",
        "normal",
    ),
    Mutant(
        "run-end-mask",
        "_core/kernels/indexers.py",
        "valid = column <",
        "valid = column <=",
        f"{POSITION_TESTS}::test_column_shard_at_every_alignment_preserves_adjacent_elements",
        "normal",
    ),
    Mutant(
        "counter-carry",
        "_core/kernels/indexers.py",
        "last_block >> 32 == self._c1",
        "first_block >> 32 == self._c1",
        f"{POSITION_TESTS}::test_split_calls_match_single_call",
        "normal",
    ),
    Mutant(
        "scalar-comparison-outside-dtype",
        "_core/dsl/values.py",
        "truncated.convert_to(I128) == scalar",
        "truncated == truncated",
        f"{BOUNDS_TESTS}::test_array_bound_compares_exactly_with_scalar_outside_its_dtype",
    ),
    Mutant(
        "speculation-failure-overwritten",
        "_core/dsl/control.py",
        "self.has_failed.get_value() | reduce_any",
        "reduce_any",
        f"{POSITION_TESTS}::test_mixed_parameter_array_matches_scalar_draws",
        "standard_gamma",
    ),
    # Compound operations
    Mutant(
        "shuffle-swap-range",
        "_core/distributions/permutation.py",
        "span = items.convert_to(type) -",
        "span = items.convert_to(type) - 1 -",
        f"{PERMUTATION_TESTS}::test_permutations_are_equally_likely",
    ),
    Mutant(
        "weighted-choice-key",
        "_core/distributions/permutation.py",
        "/ sample_standard_exponential(context)",
        "/ (sample_standard_exponential(context) + 0.01)",
        f"{PERMUTATION_TESTS}::test_weighted_choice_selects_smallest_exponential_keys",
    ),
    Mutant(
        "cdf-table-tie",
        "_core/distributions/cdf_table.py",
        "U64) <= threshold",
        "U64) < threshold",
        f"{CATEGORICAL_TESTS}::test_bisection_ties_skip_zero_weights",
    ),
    Mutant(
        "race-suffix-ignored",
        "_core/kernels/exponential_race.py",
        "has_rival = second >= min_rate",
        "has_rival = second >= best",
        "core/kernels/test_exponential_race.py::test_prefix_ties_are_resolved_by_suffix_bits",
    ),
    Mutant(
        "race-batch-loses-second-best",
        "_core/kernels/race_batch.py",
        "maximum(minimum(keys, best), second)",
        "second",
        "core/kernels/test_race_batch.py::test_fast_path_equals_exact_path",
        "700",
    ),
    Mutant(
        "race-batch-ignores-carry",
        "_core/kernels/token_samples.py",
        "2**32 - words.position % 2**32",
        "2**32",
        "core/kernels/test_race_batch.py::test_rows_and_streams_change_within_a_batch",
    ),
    Mutant(
        "top-k-count",
        "_core/kernels/truncation_thresholds.py",
        "k = filters.top_k.convert_to(U64)",
        "k = filters.top_k.convert_to(U64) + 1",
        f"{CATEGORICAL_TESTS}::test_truncation_matches_sorted_reference",
        "700 and float32",
    ),
    Mutant(
        "top-p-bracket-amount",
        "_core/kernels/truncation_thresholds.py",
        "kept_amount - bracket.amount_above",
        "(kept_amount - bracket.amount_above) // 2",
        f"{TOKEN_TESTS}::test_probabilities_match_sorted_reference",
        "50257 and flat",
    ),
    Mutant(
        "distinct-token-not-removed",
        "_core/kernels/token_tree.py",
        "mask | 1 << index % LEAF_SIZE",
        "1 << index % LEAF_SIZE",
        f"{TOKEN_TESTS}::test_distinct_tokens_equal_repeated_masked_draws",
    ),
    Mutant(
        "draft-acceptance-ignores-draft",
        "_core/kernels/draft_verification.py",
        "u * q < p",
        "u < p",
        "core/operations/test_draft_verification.py::test_sequences_follow_target_model",
        "False",
    ),
    Mutant(
        "multinomial-reused-position",
        "_core/kernels/multinomial_tree.py",
        "sample_index, start + half - 1",
        "sample_index, start",
        f"{MULTIVARIATE_TESTS}::test_multinomial_by_enumeration",
    ),
    Mutant(
        "wishart-degrees-of-freedom",
        "_core/distributions/bartlett.py",
        "df - i.convert_to(F64)",
        "df - i.convert_to(F64) * 0.98",
        f"{MULTIVARIATE_TESTS}::test_wishart",
        "float64",
    ),
    Mutant(
        "dirichlet-small-concentration",
        "_core/distributions/dirichlet.py",
        "factored.e / alpha",
        "factored.e",
        f"{MULTIVARIATE_TESTS}::test_dirichlet_at_extreme_concentrations",
    ),
    Mutant(
        "cholesky-pivot",
        "_core/kernels/pivoted_elimination.py",
        "sqrt(pivot_ratio)",
        "sqrt(pivot_ratio * 1.02)",
        f"{MULTIVARIATE_TESTS}::test_multivariate_normal_is_covariance_factor_times_normals",
        "float64",
    ),
    # cuRAND and quasi-Monte Carlo engines
    Mutant(
        "xorwow-weyl-jump",
        "_core/engines/xorwow.py",
        "(k < 32)",
        "(k < 28)",
        f"{CURAND_TESTS}::test_offset_that_uses_all_jump_matrices",
        "xorwow",
    ),
    Mutant(
        "mrg32k3a-reduction",
        "_core/engines/mrg32k3a.py",
        "(r < low) | (r >= modulus)",
        "r < low",
        f"{CURAND_TESTS}::test_large_outputs",
        "mrg32k3a",
    ),
    Mutant(
        "mtgp32-reused-parameter-set",
        "_core/operations/curand/mtgp32_recursion.py",
        " + self._reuse_index",
        "",
        "curand/test_generator.py::test_mtgp32_dynamic_ordering_is_portable_with_distinct_subsequences",
    ),
    Mutant(
        "sobol-scrambling-matrix",
        "_core/engines/sobol.py",
        "& bit - 1 | bit)",
        "& bit - 1 | bit) & ~np.uint64(bit >> 9)",
        f"{QMC_TESTS}::test_sobol_scrambling_randomizes_every_lower_digit",
    ),
    Mutant(
        "halton-scrambling-range",
        "_core/engines/halton.py",
        "- [1, 0]",
        "- [1, 1]",
        f"{QMC_TESTS}::test_scrambled_point_is_uniform_with_independent_dimensions",
        "Halton",
    ),
    Mutant(
        "latin-hypercube-round-count",
        "_core/engines/latin_hypercube.py",
        "keys[:6]",
        "keys[:2]",
        f"{QMC_TESTS}::test_latin_permutations_are_uniform_and_independent",
    ),
    # Plans and integrations
    Mutant(
        "plan-offset-argument-advances-state",
        "plan.py",
        "state = GeneratorState(state.settings, state.keys, offset)",
        "state.write_offset(offset)",
        "plan/test_plan.py::test_offsets_and_layouts",
    ),
    Mutant(
        "c-entry-point-runs-one-chunk",
        "_core/integrations/c_export/execution.py",
        "MAX_CHUNK_SIZE, ALL_CHUNKS))",
        "MAX_CHUNK_SIZE, 0))",
        "c_api/test_export.py::test_c_program_on_cpu",
    ),
    Mutant(
        "c-stream-drops-c3",
        "_core/integrations/c_export/entries.py",
        '("run_stream", load_stream)',
        '("run_stream", lambda x: (load_stream(x).key, constant(0, U64)))',
        "c_api/test_operations.py::test_program_matches_python",
    ),
    Mutant(
        "dask-batched-offset-increment",
        "dask/_graphs.py",
        "prod(global_shape[len(state.batch_shape) :])",
        "prod(global_shape)",
        "integration/test_dask.py::test_spawn_fold_in_copies_and_task_names",
    ),
    Mutant(
        "dropout-scale",
        "_core/distributions/fused_noise.py",
        "1 / (1 - p)",
        "1 / (1.001 - p)",
        "integration/test_torch_layers.py::test_dropout_of_arbitrary_bit_patterns",
        "float32",
    ),
    # Offset reservation, dispatch and caches
    Mutant(
        "launch-reservation-overflow",
        "_core/runtime/offsets.py",
        "(increment > ~offset)",
        "(increment - 1 > ~offset)",
        f"{PLAN_CACHE_TESTS}::test_hit_checks_arrays_overlap_and_end_of_stream",
        "numpy",
    ),
    Mutant(
        "launch-rollback-after-later-draw",
        "_core/runtime/offsets.py",
        "is_latest & is_same_stream",
        "is_same_stream",
        "fault_injection/test_offset_reservation.py::test_handler_that_draws_during_failing_draw_causes_no_repeat",
        "True",
    ),
    Mutant(
        "launch-rollback-after-seed",
        "_core/runtime/offsets.py",
        "is_latest & is_same_stream",
        "is_latest",
        "fault_injection/test_offset_reservation.py::test_rollback_keeps_offset_of_new_stream",
    ),
    Mutant(
        "launch-failed-hit-skips-rollback",
        "_core/dispatch/native/entry_runner.py",
        'call_function("rollback_offsets", self._state, self._reservation)',
        "pass",
        f"{PLAN_CACHE_TESTS}::test_hit_checks_arrays_overlap_and_end_of_stream",
        "numpy",
    ),
    Mutant(
        "launch-signature-omits-array-dtype",
        "_core/dispatch/native/array_encoding.py",
        "array.dtype_token, array.device_token)",
        "array.device_token)",
        f"{PLAN_CACHE_TESTS}::test_changed_dtype_or_layout_selects_another_plan",
        "numpy",
    ),
    Mutant(
        "launch-signature-omits-strides",
        "_core/dispatch/native/array_encoding.py",
        "in (array.shape, array.strides)",
        "in (array.shape,)",
        f"{PLAN_CACHE_TESTS}::test_changed_dtype_or_layout_selects_another_plan",
        "numpy",
    ),
    Mutant(
        "launch-signature-omits-check-option",
        "_core/dispatch/native/signature.py",
        "append_option(frame, common.check)",
        "pass",
        f"{PLAN_CACHE_TESTS}::test_changed_check_option_selects_another_plan",
    ),
    Mutant(
        "launch-hit-skips-scalar-constraint",
        "_core/runtime/scalar_checks.py",
        "for constraint in constraints:",
        "for constraint in constraints[:-1]:",
        f"{PLAN_CACHE_TESTS}::test_hit_checks_scalar_against_dtype_range",
    ),
    Mutant(
        "launch-eviction-order",
        "_core/dispatch/plan_cache.py",
        "item[1].last_used",
        "-item[1].last_used",
        f"{PLAN_CACHE_TESTS}::test_eviction_keeps_hot_entry_and_frees_old_plans",
    ),
    Mutant(
        "launch-hit-keeps-stale-recency",
        "_core/dispatch/native/entry_runner.py",
        "store_value(self._entry, native_hits + 1 + python_hits + misses)",
        "pass",
        f"{PLAN_CACHE_TESTS}::test_eviction_keeps_hot_entry_and_frees_old_plans",
    ),
    Mutant(
        "launch-native-path-disabled",
        "_core/dispatch/dispatcher.py",
        "if signature is not None and plan is not None:",
        "if False:",
        f"{PLAN_CACHE_TESTS}::test_contiguous_parameter_and_output_hit_at_any_size",
        "numpy",
    ),
    Mutant(
        "kernel-cache-key-omits-source",
        "_core/backends/kernel_cache.py",
        "_hash_parts(SOURCE_DIGEST, ",
        "_hash_parts(",
        f"{KERNEL_CACHE_TESTS}::test_source_change_at_any_depth_invalidates_index",
    ),
    Mutant(
        "kernel-cache-key-omits-target",
        "_core/backends/kernel_cache.py",
        "target, str(module)",
        "str(module)",
        f"{KERNEL_CACHE_TESTS}::test_targets_get_separate_entries",
    ),
    Mutant(
        "kernel-cache-trusts-shared-directory",
        "_core/platform/posix.py",
        "is_own or _is_protected(directory)",
        "True",
        f"{KERNEL_CACHE_TESTS}::test_trusted_owners_and_modes",
    ),
    Mutant(
        "kernel-cache-ignores-reads",
        "_core/backends/cache_files.py",
        "os.utime(path)",
        "pass",
        "core/backends/test_cache_files.py::test_least_recently_used_entries_are_evicted",
    ),
    Mutant(
        "tiering-ignores-call-count",
        "_core/runtime/tiering.py",
        "max(cost, MIN_CALL_COST)",
        "cost",
        "core/runtime/test_tiering.py::test_promotion_by_calls_by_work_and_from_disk",
    ),
    # User-defined samplers
    Mutant(
        "sampler-step-index",
        "_core/programs/emission.py",
        "self.iteration * len(self.step_nodes)",
        "self.iteration",
        "core/engines/test_draw_layout.py::test_words_match_documented_layout",
        "philox",
    ),
    Mutant(
        "sampler-shared-retry-blocks",
        "_core/engines/draw_layout.py",
        "derive_step_stream(words.stream, step_index)",
        "words.stream",
        "core/engines/test_draw_layout.py::test_words_match_documented_layout",
        "philox",
    ),
    Mutant(
        "sampler-table-bound",
        "_core/programs/emission.py",
        "wrapped_index < length",
        "wrapped_index <= length",
        "core/programs/test_emission.py::test_strided_table_with_negative_and_invalid_indices",
    ),
    Mutant(
        "sampler-native-guard",
        "_core/dispatch/native_entry.py",
        ".checks, *guard)",
        ".checks,)",
        "core/frontend/test_dependencies.py::test_native_calls_and_plans_follow_changes",
    ),
    # JAX
    Mutant(
        "jax-outer-generator-in-inner-trace",
        "_core/arrays/jax_adapter.py",
        "trace is not seeding_trace",
        "seeding_trace is None",
        "jax_checks/check_transformations.py::test_outer_generator_raises",
        "scan",
    ),
    Mutant(
        "jax-shard-position-carry",
        "_core/integrations/jax/partitioning.py",
        "(low < increment[0])",
        "(low < 0)",
        "integration/test_jax.py::test_sharding_on_host_devices",
    ),
    # Numba and the C library
    Mutant(
        "numba-shared-claim-release",
        "_core/integrations/numba/ownership.py",
        'state["borrowing_cache"] = state["lookahead_cache"] = 0',
        'state["lookahead_cache"] = 0',
        "integration/test_numba_processes.py::test_threads_take_turns_with_stored_child",
    ),
    Mutant(
        "scalar-search-ambiguity",
        "_core/distributions/discrete/search.py",
        "(ramps >= 1, ramps > 0)",
        "(ramps >= 1, ramps >= 1)",
        "integration/test_numba.py::test_changing_small_means",
    ),
    Mutant(
        "c-overlap-of-negative-stride",
        "_core/integrations/c_export/validation.py",
        "start, last = minimum(start, last), maximum(start, last)",
        "last = maximum(start, last)",
        "c_api/test_operations.py::test_invalid_parameter_pointers",
    ),
]


def apply_mutation(mutant: Mutant, source_text: str) -> str:
    """Return `source_text` with `mutant.pattern` replaced."""
    if (match_count := source_text.count(mutant.pattern)) != 1:
        raise MutationError(
            f"{mutant.pattern!r} must match once in {mutant.source_path}; got {match_count} matches"
        )
    return source_text.replace(mutant.pattern, mutant.replacement)


def copy_project(work_directory: Path) -> None:
    for name in ("src", "tests"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(PROJECT_ROOT / name, work_directory / name, ignore=ignore)
    shutil.copy(PROJECT_ROOT / "pyproject.toml", work_directory)
    # Timestamp-based bytecode would miss an edit of equal length within the same second.
    compileall.compile_dir(
        work_directory / "src", quiet=1, invalidation_mode=PycInvalidationMode.CHECKED_HASH
    )


def run_selection(mutant: Mutant, work_directory: Path) -> str | None:
    """Run the mutant's tests, and describe the first failure. Return None if there is none.

    Raise `MutationError` after a collection or fixture error, a crash or a timeout, and if no
    test ran.
    """
    report_path = work_directory / "report.xml"
    report_path.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", f"--junitxml={report_path}"]
    command += [f"tests/{mutant.test_id}", "-m", "not gpu", "-k", mutant.keyword_expression]
    environment = os.environ | {
        "PYTHONPATH": str(work_directory / "src"),
        "ISORAND_CACHE_DIR": str(work_directory / "kernel-cache"),
    }
    try:
        process = subprocess.run(
            command,
            cwd=work_directory,
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise MutationError(f"{mutant.test_id} timed out after {TIMEOUT_SECONDS} s") from None
    output = (process.stdout + process.stderr)[-2000:]
    if process.returncode not in (0, 1) or not report_path.exists():
        raise MutationError(f"pytest exited with status {process.returncode}:\n{output}")
    cases = list(ElementTree.parse(report_path).iter("testcase"))
    if any(case.find("error") is not None for case in cases):
        raise MutationError(f"{mutant.test_id} has a collection or fixture error:\n{output}")
    if all(case.find("skipped") is not None for case in cases):
        raise MutationError(f"every selected case of {mutant.test_id} was skipped")
    for case in cases:
        if (failure := case.find("failure")) is not None:
            return f"{case.get('name')}: {' '.join(failure.get('message', '').split())[:80]}"
    return None


def run_mutant(mutant: Mutant, work_directory: Path) -> str | None:
    """Describe the test failure that kills `mutant`, or return None if it survives."""
    path = work_directory / "src/isorand" / mutant.source_path
    original_text = path.read_text()
    mutated_text = apply_mutation(mutant, original_text)
    if failure := run_selection(mutant, work_directory):
        raise MutationError(f"the selection fails without the mutation: {failure}")
    path.write_text(mutated_text)
    try:
        return run_selection(mutant, work_directory)
    finally:
        path.write_text(original_text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name_regex", nargs="?", default="", help="selects mutants by name")
    name_regex = parser.parse_args().name_regex
    mutants = [mutant for mutant in MUTANTS if re.search(name_regex, mutant.name)]
    if not mutants:
        parser.error(f"no mutant's name matches {name_regex!r}")
    killed_count = 0
    with tempfile.TemporaryDirectory(prefix="isorand-mutants-") as directory_name:
        copy_project(work_directory := Path(directory_name))
        for mutant in mutants:
            try:
                failure = run_mutant(mutant, work_directory)
            except MutationError as error:
                status, detail = "ERROR", str(error)
            else:
                status, detail = ("killed", failure) if failure else ("SURVIVED", mutant.test_id)
            killed_count += status == "killed"
            print(f"{status:8} {mutant.name}  {detail}", flush=True)
    print(f"{killed_count} of {len(mutants)} mutants killed")
    return int(killed_count < len(mutants))


if __name__ == "__main__":
    sys.exit(main())
