"""Runs the check and the shards on the hosts of a Ray cluster, so that to the launcher they look like its own children.

`relay` is the launcher's child. It joins the cluster by `connection`, and holds one `placement`, whose size `sizing`
works out. `agent` is the actor there, which starts the same commands as the launcher does on its own machine.
"""
