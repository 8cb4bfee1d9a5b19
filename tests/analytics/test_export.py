import csv
import io

from throttlewatch.analytics.user_sql.export import to_csv


def test_formulas_stay_text_and_numbers_stay_numbers():
    row = ["=1+1", " @SUM(A1)", "-x", "\tx", 'a,"b"\nc', -5, 1.5, None, True, ["=a"]]
    header, cells = csv.reader(io.StringIO(to_csv(["=name"], [row])))
    assert header == ["'=name"]
    assert cells == ["'=1+1", "' @SUM(A1)", "'-x", "'\tx", 'a,"b"\nc', "-5", "1.5", "", "true", '["=a"]']
