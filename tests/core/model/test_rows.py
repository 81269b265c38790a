import pytest

from itemfold.core.model.rows import ThreadRow


def test_a_row_cannot_change_without_being_saved():
    with pytest.raises(AttributeError, match="immutable"):
        ThreadRow(0, "thread").model = "other"
