# Any number of classes for each sample.
name: multilabel
label_smoothing: 0.0
