# Any number of classes for each sample.
name: multilabel
