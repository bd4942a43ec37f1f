"""A Beam job of your own that ends in a federated dataset: it drops implausible ages on the way.

python examples/beam_job.py patients.csv DATA LABEL CLIENT_COLUMN AGE_COLUMN [BEAM_OPTIONS]
"""

import sys

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from pipelines.data import ReadDataset, ReadExamples, WriteDataset

file, data, label, client, age, *flags = sys.argv[1:]
options = PipelineOptions(["--runner=FnApiRunner", *flags])  # Beam's default downloads a binary

with beam.Pipeline(options=options) as pipeline:
    _ = (
        pipeline
        | ReadExamples(file, label=label, client_column=client)
        | beam.Filter(lambda row: 18 <= float(row[age] or "nan") <= 110)
        | WriteDataset(data, label=label, client_column=client)
    )

with beam.Pipeline(options=options) as pipeline:
    _ = (
        pipeline
        | ReadDataset(data, roles=["anchor", "train"])
        | beam.MapTuple(lambda name, row: (name, float(row[age])))
        | beam.combiners.Mean.PerKey()
        | beam.MapTuple(lambda name, mean: print(f"{name}: mean age {mean:.1f}"))
    )
