import numpy as np
import pyarrow as pa
import pytest

from pipelines.data.schema.identifiers import Look, look_of, spelled_alike

PEOPLE = np.repeat(np.arange(30), 4).tolist()
WORDS = [
    a + b
    for a in ("Zor", "Vel", "Quin", "Bra", "Tul")
    for b in ("ka", "ne", "sh", "do", "mi", "ru")
]
GIVEN = ["Anna", "Wei", "Omar", "Xavi", "Mary"]
CELLS = {
    "numbers": PEOPLE,
    "codes": [f"K-{7100 + n}" for n in PEOPLE],
    "long numbers": [4_000_003 + 7919 * n for n in PEOPLE],
    "names": [f"{WORDS[n]}, {GIVEN[n % 5]}".upper() for n in PEOPLE],
    "rare names": [f"{WORDS[n]} {WORDS[-n]}" for n in PEOPLE],
    "sentences": [f"seen with {GIVEN[n % 5]} {WORDS[n]} today" for n in PEOPLE],
    "words": [WORDS[n] for n in PEOPLE],
    "emails": [f"{WORDS[n]}@example.org" for n in PEOPLE],
    "phones": [f"+41 79 555 01 {n:02}" for n in PEOPLE],
    "dashed phones": [f"555-867-53{n:02}" for n in PEOPLE],
    "plain phones": [f"55501{n:02}" for n in PEOPLE],
    "flags": [["yes", "no", ""][n % 3] for n in PEOPLE],
    "subjects": [["Maths", "Art", "French"][n % 3] for n in PEOPLE],
    "ratings": [["Very Good", "Quite Good", "Very Bad"][n % 3] for n in PEOPLE],
    "fractions": [n / 7 + 0.01 for n in PEOPLE],
    "dates": [f"Jan {n + 1}, 2024" for n in PEOPLE],
    "packed dates": [20240101 + n for n in PEOPLE],
    "seconds": [1_700_000_003 + 7919 * n for n in PEOPLE],
    "amounts": [f"1 234 567 {100 + n}" for n in PEOPLE],
    "salaries": [41_000 + 1500 * n for n in PEOPLE],
    "pressures": np.random.default_rng(0).normal(101_325, 6, 120).astype(int).tolist(),
}
PERSON_HEADERS = (
    "patient,Patient ID,patientId,PATIENT_NO,Patient #,pat_id,id_paciente,subject,USUBJID,MRN,"
    "medical record number,NHS No.,record_number,participant-code,hospital_patient_id,user_id"
)
LOOKS = {
    Look.PERSON: [
        *((header, "numbers") for header in PERSON_HEADERS.split(",")),
        *(("name", "rare names"), ("Patient's name", "names"), ("Tel.", "plain phones")),
        *(("c3", cells) for cells in ("emails", "phones", "dashed phones")),
    ],
    Look.ID: [
        *((header, "numbers") for header in ("id", "visit_id", "household")),
        *(("surname", "words"), ("who", "names"), ("note", "sentences")),
    ],
    Look.STAFF: [("doctor_name", "names"), ("seen by", "rare names"), ("clinic_mail", "emails")],
    Look.UNCLEAR: [("ref", cells) for cells in ("codes", "long numbers", "rare names", "words")],
    None: [
        *((header, "numbers") for header in ("patient_age", "patients", "pt", "ward_id", "acid")),
        *((header, "flags") for header in ("phone", "email", "student", "patient_id")),
        *(("subject", "subjects"), ("city", "rare names"), ("diagnosis_code", "codes")),
        *(("contact", "packed dates"), ("patient", "fractions")),
        *(("c3", cells) for cells in list(CELLS)[list(CELLS).index("flags") :]),
    ],
}


@pytest.mark.parametrize("expected", LOOKS, ids=str)
def test_a_column_is_judged_by_its_name_and_its_cells(expected):
    found = {
        (header, cells): look_of(header, pa.chunked_array([list(map(str, CELLS[cells]))]))
        for header, cells in LOOKS[expected]
    }
    assert found == dict.fromkeys(LOOKS[expected], expected)


def test_one_id_has_one_spelling():
    cells = ["007", "7", "7.0", "70", "0", "Zoë Li", "ZOE\u0308\u00a0LI\u200b", "N/A", ""]
    ids = spelled_alike(pa.chunked_array([cells])).to_pylist()
    assert [ids.index(name) for name in ids] == [0, 0, 0, 3, 4, 5, 5, 7, 7] and not ids[-1]
