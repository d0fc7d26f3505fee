"""Google's dp-accounting, which shares no code with Opacus."""

import dp_accounting


def independent_epsilon(events, delta, interval=1e-3):
    """`events` as `tabir budget --json` prints them."""
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=interval)
    for event in events:
        noise = dp_accounting.GaussianDpEvent(event["noise_multiplier"])
        accountant.compose(dp_accounting.PoissonSampledDpEvent(event["sample_rate"], noise), event["steps"])
    return accountant.get_epsilon(delta)
