"""The public names, and that they keep up with the C headers."""

import dataclasses
import inspect

import pytest

import gradsync
import gradsync.torch
from gradsync._group import GroupConfig
from gradsync._native import ffi


def fields_of(struct):
    return {name for name, _ in ffi.typeof(struct).fields} - {"size"}


@pytest.mark.parametrize(("package", "others"), [(gradsync, {"torch"}), (gradsync.torch, set())])
def test_nothing_is_public_but_what_is_listed(package, others):
    assert {name for name in vars(package) if not name.startswith("_")} == {*package.__all__, *others}


@pytest.mark.parametrize(
    ("record", "struct", "left_out"),
    [
        (gradsync.Assignment, "gsync_assignment", set()),
        (gradsync.DeviceInfo, "gsync_device_info", set()),
        (gradsync.DeviceResult, "gsync_device_result", set()),
        (gradsync.GroupStats, "gsync_group_stats", set()),
        (gradsync.MemoryStats, "gsync_memory_stats", set()),
        (gradsync.OperationResult, "gsync_operation_result", {"device_count"}),
        (gradsync.ReducerStats, "gsync_reducer_stats", set()),
        (gradsync.Straggler, "gsync_straggler", set()),
        (gradsync.SyncResult, "gsync_sync_result", set()),
    ],
)
def test_results_have_the_fields_of_their_structs(record, struct, left_out):
    assert {field.name for field in dataclasses.fields(record)} == fields_of(struct) - left_out


@pytest.mark.parametrize(
    ("keywords", "struct", "left_out"),
    [
        (GroupConfig.__annotations__, "gsync_group_config", set()),
        (inspect.signature(gradsync.Coordinator).parameters, "gsync_coordinator_config", set()),
        (inspect.signature(gradsync.Optimizer).parameters, "gsync_optimizer_config", set()),
        (
            inspect.signature(gradsync.Reducer).parameters,
            "gsync_reducer_config",
            {"exchange", "gathered_context"},
        ),
    ],
)
def test_every_field_of_a_config_is_a_keyword(keywords, struct, left_out):
    assert {name.removesuffix("_ms") for name in fields_of(struct)} - set(keywords) == left_out


def test_every_status_has_an_exception_with_a_public_name():
    errors = gradsync.Error.__subclasses__()
    assert len(errors) == len(ffi.typeof("gsync_status").elements) - 1
    assert all(error.__module__ == "gradsync" and error.__name__ in gradsync.__all__ for error in errors)
