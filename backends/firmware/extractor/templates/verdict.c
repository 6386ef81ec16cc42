#ifdef {{ PREFIX }}_UNKNOWN_THRESHOLD
    verdict.unknown = {{ prefix }}_is_unknown();
    verdict.distance = {{ prefix }}_get_distance();
    verdict.rejected |= verdict.unknown;
#endif
    for (int i = 1; i < {{ PREFIX }}_{{ "CLASSES" if has_exits else "OUTPUT_SIZE" }}; i++) {
        if (scores[i] > scores[verdict.label]) verdict.label = i;
    }
    on_verdict(&verdict, callback_context);
