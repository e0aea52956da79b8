from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from stepkeeper.stats import DataType, StringTensorInfoMap, TensorInfo, schema_pb2

DATA = Path(__file__).parents[1] / "data/tensorflow"
ROOTS = ["StepStats", "DeviceStepStats", "NodeExecStats", "TensorInfo", "ScopedAllocatorOptions"]


@pytest.fixture(scope="module")
def theirs():
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((DATA / "schema.binpb").read_bytes()).file:
        pool.Add(file)
    return pool


def local_name(descriptor):
    return descriptor and descriptor.full_name.partition(".")[2]


def describe(roots):
    """Every message and enum that `roots` reach, with all that decides its bytes and its text."""
    found, waiting = {}, list(roots)
    while waiting:
        message = waiting.pop()
        if local_name(message) in found:
            continue
        proto = descriptor_pb2.DescriptorProto()
        message.CopyToProto(proto)
        labels = {field.name: field.label for field in proto.field}
        found[local_name(message)] = {
            field.name: (
                field.number,
                field.type,
                labels[field.name],
                not field.GetOptions().HasField("packed") or field.GetOptions().packed,
                field.has_presence,
                field.containing_oneof and field.containing_oneof.name,
                local_name(field.message_type or field.enum_type),
                field.message_type and field.message_type.GetOptions().map_entry,
            )
            for field in message.fields
        }
        for field in message.fields:
            if field.message_type:
                waiting.append(field.message_type)
            if field.enum_type:
                found[local_name(field.enum_type)] = {v.name: v.number for v in field.enum_type.values}
    return found


def test_the_schema_matches_tensorflows_field_for_field(theirs):
    ours = schema_pb2.DESCRIPTOR.message_types_by_name
    expected = describe(theirs.FindMessageTypeByName(f"tensorflow.{name}") for name in ROOTS)
    assert describe(ours[name] for name in ROOTS) == expected
    assert set(ours) - set(expected) == {"StepStatsHolder"}


def test_tensorflows_signature_passes_through_the_map_unchanged(theirs):
    signature_class = message_factory.GetMessageClass(theirs.FindMessageTypeByName("tensorflow.SignatureDef"))
    inputs = signature_class.FromString((DATA / "signature_def.binpb").read_bytes()).inputs
    ours = StringTensorInfoMap({k: TensorInfo.FromString(v.SerializeToString()) for k, v in inputs.items()})
    assert ours
    assert {k: str(v) for k, v in ours.items()} == {k: str(v) for k, v in inputs.items()}
    with pytest.raises(TypeError, match="FromString"):
        ours.update(inputs)


def test_the_map_has_get_put_erase_size_empty_and_iteration():
    infos, x, y = StringTensorInfoMap(), TensorInfo(name="x:0"), TensorInfo(name="y:0")
    assert (infos.empty(), infos.size(), infos.get("x")) == (True, 0, None)
    infos.put("x", y).put("y", y).put("x", x)
    assert (infos.empty(), infos.size(), infos.get("x")) == (False, 2, x)
    assert list(infos.items()) == [("x", x), ("y", y)]
    assert [infos.erase("x"), infos.erase("x")] == [1, 0]
    assert infos == {"y": y}
    with pytest.raises(KeyError, match="x"):
        infos["x"]


def test_the_map_copies_a_value_in_and_lets_it_be_changed_in_place():
    info = TensorInfo(dtype=DataType.DT_FLOAT)
    infos = StringTensorInfoMap({"x": info})
    info.dtype = DataType.DT_INT8
    infos["x"].name = "x:0"
    assert infos["x"] == TensorInfo(name="x:0", dtype=DataType.DT_FLOAT)


@pytest.mark.parametrize(("name", "info"), [(1, TensorInfo()), ("x", None), ("x", {"name": "x"})])
def test_the_map_refuses_other_types(name, info):
    with pytest.raises(TypeError, match="must be"):
        StringTensorInfoMap().put(name, info)
