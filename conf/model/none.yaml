# For classifiers: the same model with the ODE removed.
_target_: node_train.tasks.classification.no_field
