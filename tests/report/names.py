"""Names that look like markup, C or formulas, to replace those of `create_flow_table`."""

CLASSES = {
    "normal": "=1+1 <script>document.write('x')</script>",
    "scan": '"@SUM(A1)" */ %s ??/ {{ 7 }} &amp; <img src=x.png onerror=close()> \\',
    "flood": "-洪水 فيضان " + "W" * 90,
}
COLUMNS = {"duration": '=A1 "<u>" */ \\', "size": "+размер\n#error", "proto": "@<img src=y.png>"}
VALUES = {"tcp": "-", "udp": '=udp"*/', "icmp": "-1x"}
FILES = ("=1+1 <u onclick=x>.csv", "-" + "長" * 70 + ".csv")
SPEC_NAME = "<u>\"a & b' ??"
