from hypothesis.internal.conjecture import providers

from operators.conftest import check_accuracy, poisoned_allocations

__all__ = ["check_accuracy", "poisoned_allocations"]

# Hypothesis also draws the constants that it finds in the loaded modules, and no setting disables that. Even
# derandomized examples would then depend on the order of the tests.
providers._get_local_constants = providers.Constants
