"""All that a feature may use of the runtime, beside the public API: re-exports and thin functions, with no state.

Import the module for your topic. `system`, `network` and `inspection` load no actor code, so commands can use them.
"""
