# The training data of configs/nemo.yaml, in NeMo's format. made_up_speech.py writes the files.
input_cfg:
  - type: nemo_tarred
    manifest_filepath: made_up/speech/en.json
    tarred_audio_filepaths: made_up/speech/en_audio__OP_0..3_CL_.tar
    weight: 0.5
    tags: {lang: en}
  - type: group
    weight: 0.5
    tags: {resources: low}
    input_cfg:
      - type: nemo
        manifest_filepath: made_up/speech/de.json
        weight: 3
        tags: {lang: de}
      - type: nemo
        manifest_filepath: made_up/speech/cy.json
        weight: 1
        tags: {lang: cy}
