"""`convert`: understands a module's forward, keeps the object, and guards what the forward read.

A *rule* is a function that computes a module's output from the module's own state, by our ops.

1. `closed_world` runs the forward on `stand_ins`, and refuses whatever it does not understand.
2. `compare` holds what is left, one straight line of `operations`, to a rule that `find` proposes.
   It also learns the forward's `habits`, which callers may rely on.
3. `converted` gives the module a subclass of its class, whose forward runs the rule.
4. `guard` checks at each call what the forward and the rule read. On a miss, the own forward runs.

Refusing a module is always allowed. A wrong result never is.
"""
