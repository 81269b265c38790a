# From the repository's root: docker build --file deploy/Dockerfile --tag itemfold:0.3.0 .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY deploy/requirements.txt ./
RUN python -m venv /opt/itemfold \
 && /opt/itemfold/bin/pip install --no-deps --only-binary :all: --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY schemas schemas
COPY operators operators
RUN /opt/itemfold/bin/pip install --no-deps . \
 && /opt/itemfold/bin/pip check

FROM ${BASE}
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin itemfold \
 && install --directory --owner 10001 --group 10001 /var/lib/itemfold /var/lib/itemfold-archive
COPY --from=build /opt/itemfold /opt/itemfold
ENV PATH=/opt/itemfold/bin:$PATH
# The state is one level down, because the root of a volume may hold lost+found.
ENV ITEMFOLD_STATE_DIR=/var/lib/itemfold/state
ENV ITEMFOLD_HTTP_HOST=0.0.0.0
USER 10001:10001
EXPOSE 9464 8464 9465
ENTRYPOINT ["itemfold"]
CMD ["run"]
