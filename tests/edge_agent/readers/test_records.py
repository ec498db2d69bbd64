import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from edge_agent.errors import BadInput
from edge_agent.readers import records
from edge_agent.readers.records import decode_image, list_images, read_csv, read_npz


def test_npz_keeps_types_and_gives_native_byte_order(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", X=np.arange(4, dtype=">i2"), y=[b"a", "é".encode()] * 2)
    x, y = read_npz(tmp_path / "a.npz")
    assert (x.dtype, x.tolist(), y.tolist()) == (np.int16, [0, 1, 2, 3], ["a", "é", "a", "é"])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "record 1 .* in x"),
        ({"x": [1, 2], "y": [-np.inf, 1]}, "record 0 .* in y"),
        ({"x": [1, 2], "y": [0]}, "one row for each record"),
        ({"x": [1], "y": np.array([{}], object)}, "Python objects"),
        ({"x": ["a"], "y": [0]}, "real numbers"),
        ({"images": [1], "y": [0]}, "no array called x; it holds images, y"),
        ({"x": [], "y": []}, "no records"),
    ],
)
def test_bad_npz(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(BadInput, match=cause):
        read_npz(tmp_path / "a.npz")


@pytest.mark.parametrize(("rows", "cause"), [(10**12, "more than 4 GB"), (10, "damaged")])
def test_an_npz_that_claims_more_than_it_holds(tmp_path, rows, cause):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(BadInput, match=cause):
        read_npz(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "text",
    [
        "a,b,label\n1500,2.125,x\n3,0.5,z\n",
        "a;b;Class\n1.500;2,125;x\n3;0,5;z\n",
        'a,b,label\n"1,500",2.125,x\n3,0.5,z\n',
        'a,b,label\n1500,"2,125",x\n3,"0,5",z\n',
        ",a,b,target\n0,1500,2.125,x\n1,3,0.5,z\n",
        "y\ta\tb\nx\t1.5E+03\t2.125\nz\t3\t.5\n",
    ],
)
def test_csv_spellings_give_the_same_records(write, monkeypatch, text):
    monkeypatch.setattr(records, "CELLS_AT_ONCE", 1)
    x, labels, names = read_csv(write(text), None, None)
    assert (x.dtype, x.tolist()) == (np.float32, [[1500, 2.125], [3, 0.5]])
    assert (labels, names) == (["x", "z"], ["a", "b"])


def test_columns_are_chosen_and_ordered_by_name(write):
    x, labels, names = read_csv(write("B;note;Mass; A \n1;hello;2,5;3\n"), "mass", ["a", "b"])
    assert (x.tolist(), labels, names) == ([[3, 1]], ["2.5"], ["A", "B"])


def test_a_coordinate_called_y_is_not_the_label(write):
    assert read_csv(write("x,y,label\n1,2,a\n"), None, None)[2] == ["x", "y"]
    with pytest.raises(BadInput, match="no label column"):
        read_csv(write("x,y,z,kind\n1,2,3,4\n"), None, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,label\n1,x\n,x\n", "line 3, column 'a': the cell is empty"),
        ("a,label\n1,x\nn/a,x\n", "line 3, column 'a': 'n/a'"),
        ("a,label\ninf,x\n", "line 2, column 'a': 'inf'"),
        ("a,label\n1e39,x\n", "too large"),
        ("a,label\n1\n", "line 2, column 'label': the label is empty"),
        ('a,label\n"1,234",x\n', "line 2: .* thousands or decimals"),
        ("a;label\n1.234;x\n", "line 2: .* thousands or decimals"),
        ("a;label\n1,5;x\n2.5;x\n", "line 3.* does not use ','"),
        ("a,kind\n1,x\n", "--label. Its columns are 'a', 'kind'"),
        ("a,class,target\n1,2,3\n", "class or target"),
        ("a,A,label\n1,2,x\n", "more than one column 'a'"),
        ("a,,label\n1,2,x\n", "column 2 has no name"),
        ("a,label\n", "no records"),
    ],
)
def test_bad_csv(write, text, cause):
    with pytest.raises(BadInput, match=cause):
        read_csv(write(text), None, None)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_images_are_listed_without_the_clutter(tmp_path):
    touch(tmp_path, "tug/1.JPG", "tug/Thumbs.db", "tug/._1.JPG", "ferry/may/2.png", "README.txt")
    touch(tmp_path, "__MACOSX/tug/1.jpg", ".cache/3.png")
    (tmp_path / "tug" / "loop").symlink_to(tmp_path / "tug")
    expected = [(tmp_path / "ferry/may/2.png", "ferry"), (tmp_path / "tug/1.JPG", "tug")]
    assert list_images(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [("1.png", "has no class"), ("tug/1.heic", "convert it"), ("tug/a.txt", "no images")],
)
def test_no_picture_is_skipped_silently(tmp_path, name, cause):
    touch(tmp_path, name)
    with pytest.raises(BadInput, match=cause):
        list_images(tmp_path)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "kind", "pixel"),
    [
        (Image.new("L", (3, 2), 7), "PNG", [7]),
        (Image.new("1", (3, 2), 1), "BMP", [255]),
        (Image.new("RGB", (3, 2), (255, 0, 51)).convert("P"), "GIF", [255, 0, 51]),
        (Image.new("RGBA", (3, 2), (9, 9, 9, 0)), "PNG", [255, 255, 255]),
        (Image.new("LA", (3, 2), (7, 255)), "PNG", [7]),
        (Image.new("CMYK", (3, 2), (0, 255, 255, 0)), "TIFF", [255, 0, 0]),
        (Image.new("I;16", (3, 2), 128 * 257), "PNG", [128]),
        (Image.new("F", (3, 2), 0.2), "TIFF", [51]),
    ],
)
def test_kinds_of_image(image, kind, pixel):
    pixels = decode_image(saved(image, kind))
    assert (pixels.dtype, pixels.shape) == (np.uint8, (len(pixel), 2, 3))
    assert pixels[:, 0, 0].tolist() == pixel


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.fromarray(np.array([[1, 2]], np.uint8))
    assert decode_image(saved(image, exif=exif)).tolist() == [[[1], [2]]]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photograph_with_an_odd_exif_tag_is_still_read(kind):
    orientation = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + orientation + resolution_as_text + bytes(4)
    Image.new("RGB", (2, 1)).save(file := io.BytesIO(), kind, exif=exif)
    assert decode_image(file.getvalue()).shape == (3, 2, 1)


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_bomb_is_refused_from_its_header(side):
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(BadInput, match="pixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_damaged_images():
    with pytest.raises(BadInput, match="damaged"):
        decode_image(saved(Image.effect_noise((64, 64), 50))[:200])
    with pytest.raises(BadInput, match="not a PNG"):
        decode_image(b"hello")
