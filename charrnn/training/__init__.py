"""Training. To follow one step from `api.train`, read these in order:

job          `train` locks the run directory, and creates or resumes the run
setup        `create_run` encodes the corpus, plans the hyperparameters and initialises the weights
trainer      `Trainer.fit` repeats the step, and validates and saves when due
train_step   `TrainStep.step` loads a batch, runs forward and backward, and updates the weights
"""
