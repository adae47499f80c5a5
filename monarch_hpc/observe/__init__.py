"""Looking into a running job from outside: `monarch stacks`, `top` and `trace`.

`collecting` asks the daemons that the store names. `stacks`, `top` and `trace` turn the answers into text and files.
`listing` puts a controller in the store. `tables` and `log_options` serve meshes' display and `logging_option`.
"""
