"""Looking into a running job from outside: `monarch stacks`, `top` and `trace`.

`survey` asks the daemons that the store names. The other modules turn its answers into text and files.
"""
