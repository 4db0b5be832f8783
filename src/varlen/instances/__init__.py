"""Readers, fields, vocabularies and a multiprocess loader, under the names of AllenNLP 2.10."""

from varlen.instances.collators import (
    DataCollator,
    DefaultDataCollator,
    LanguageModelingDataCollator,
    allennlp_collate,
)
from varlen.instances.errors import ConfigurationError, WorkerError
from varlen.instances.fields.field import DataArray, Field, SequenceField
from varlen.instances.fields.labels import LabelField, MultiLabelField, SequenceLabelField
from varlen.instances.fields.lists import ListField
from varlen.instances.fields.positions import AdjacencyField, IndexField, SpanField
from varlen.instances.fields.text import TextField, TextFieldTensors
from varlen.instances.fields.values import FlagField, MetadataField, TensorField
from varlen.instances.indexers import (
    IndexedTokenList,
    SingleIdTokenIndexer,
    TokenCharactersIndexer,
    TokenIndexer,
)
from varlen.instances.instance import Instance
from varlen.instances.loader import DataLoader, MultiProcessDataLoader, SimpleDataLoader
from varlen.instances.pretrained_indexers import (
    PretrainedTransformerIndexer,
    PretrainedTransformerMismatchedIndexer,
)
from varlen.instances.pretrained_tokenizer import PretrainedTransformerTokenizer
from varlen.instances.reader import (
    DatasetReader,
    DatasetReaderInput,
    DistributedInfo,
    PathOrStr,
    WorkerInfo,
)
from varlen.instances.samplers import BatchSampler, BucketBatchSampler, MaxTokensBatchSampler
from varlen.instances.table import Batch, TensorDict
from varlen.instances.tokenizers import CharacterTokenizer, Tokenizer, WhitespaceTokenizer
from varlen.instances.tokens import Token
from varlen.instances.vocabulary import DEFAULT_OOV_TOKEN, DEFAULT_PADDING_TOKEN, Vocabulary

ArrayField = TensorField

__all__ = [
    "DEFAULT_OOV_TOKEN",
    "DEFAULT_PADDING_TOKEN",
    "AdjacencyField",
    "ArrayField",
    "Batch",
    "BatchSampler",
    "BucketBatchSampler",
    "CharacterTokenizer",
    "ConfigurationError",
    "DataArray",
    "DataCollator",
    "DataLoader",
    "DatasetReader",
    "DatasetReaderInput",
    "DefaultDataCollator",
    "DistributedInfo",
    "Field",
    "FlagField",
    "IndexField",
    "IndexedTokenList",
    "Instance",
    "LabelField",
    "LanguageModelingDataCollator",
    "ListField",
    "MaxTokensBatchSampler",
    "MetadataField",
    "MultiLabelField",
    "MultiProcessDataLoader",
    "PathOrStr",
    "PretrainedTransformerIndexer",
    "PretrainedTransformerMismatchedIndexer",
    "PretrainedTransformerTokenizer",
    "SequenceField",
    "SequenceLabelField",
    "SimpleDataLoader",
    "SingleIdTokenIndexer",
    "SpanField",
    "TensorDict",
    "TensorField",
    "TextField",
    "TextFieldTensors",
    "Token",
    "TokenCharactersIndexer",
    "TokenIndexer",
    "Tokenizer",
    "Vocabulary",
    "WhitespaceTokenizer",
    "WorkerError",
    "WorkerInfo",
    "allennlp_collate",
]
