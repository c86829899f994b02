"""What `kilnc.load` imports and maps."""

from tests.support.processes import python


def test_loading_imports_neither_onnx_nor_the_compiler_and_maps_the_weights(saved):
    code = """if True:
        import kilnc, mmap, sys
        model = kilnc.load(sys.argv[1])
        assert all(isinstance(section.obj, mmap.mmap) for section in model.artifact.sections)
        packages = {name.split(".")[1] for name in sys.modules if name.startswith("kilnc.")}
        print(*sorted(packages), "onnx" in sys.modules)
    """
    assert python(code, saved) == "base errors runtime False"
