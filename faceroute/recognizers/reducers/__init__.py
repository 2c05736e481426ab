"""The built-in reducers. `contracts.Reducer` documents the arguments and results of `fit` and `transform`."""
