import torch


def operations(function, *names):
    """The input shapes and the first input's type in each call of one of these of torch's operations."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = (event for event in profile.events() if event.name.removeprefix("aten::") in names)
    return [(event.input_shapes, event.input_dtypes[0]) for event in events]


def rows_of_matmuls(function, weight):
    """How many rows each forward matmul with a matrix of `weight`'s shape took."""
    calls = operations(function, "linear")
    return [torch.Size(shapes[0][:-1]).numel() for shapes, _ in calls if tuple(shapes[1]) == weight.shape]
