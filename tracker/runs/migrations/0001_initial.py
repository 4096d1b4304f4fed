import django.db.models.deletion
import django.db.models.expressions
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Run',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_calls', models.BigIntegerField(default=0)),
                ('input_tokens', models.BigIntegerField(default=0)),
                ('cache_read_tokens', models.BigIntegerField(default=0)),
                ('cache_write_tokens', models.BigIntegerField(default=0)),
                ('output_tokens', models.BigIntegerField(default=0)),
                ('tool_calls', models.BigIntegerField(default=0)),
                ('tool_failures', models.BigIntegerField(default=0)),
                ('unpriced_calls', models.BigIntegerField(default=0)),
                ('estimated_calls', models.BigIntegerField(default=0)),
                ('unenforced_calls', models.BigIntegerField(default=0)),
                ('cost_nanos', models.BigIntegerField(default=0)),
                ('cache_saved_nanos', models.BigIntegerField(default=0)),
                ('definition_nanos', models.BigIntegerField(default=0)),
                ('trace_id', models.CharField(max_length=32)),
                ('name', models.TextField()),
                ('agent', models.TextField()),
                ('user', models.TextField(blank=True)),
                ('conversation', models.TextField(blank=True)),
                ('labels', models.TextField()),
                ('status', models.TextField(choices=[('running', 'Running'), ('ok', 'Ok'), ('error', 'Error'), ('cancelled', 'Cancelled'), ('stopped', 'Stopped'), ('abandoned', 'Abandoned')])),
                ('started_us', models.BigIntegerField()),
                ('duration_us', models.BigIntegerField()),
                ('expires_us', models.BigIntegerField()),
                ('limit_nanos', models.BigIntegerField()),
                ('step_count', models.IntegerField()),
                ('notable_steps', models.IntegerField()),
                ('looping', models.BooleanField()),
                ('tool_trail', models.TextField()),
                ('agent_rank', models.BigIntegerField()),
                ('head_rank', models.BigIntegerField()),
                ('overrun', models.BooleanField(db_default=False)),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='Content',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', models.BigIntegerField()),
                ('ended_us', models.BigIntegerField()),
                ('size', models.IntegerField()),
                ('data', models.BinaryField()),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, to='accounts.project')),
                ('run', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, to='runs.run')),
            ],
        ),
        migrations.CreateModel(
            name='RunNote',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('run_ids', models.TextField()),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.CASCADE, to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='Step',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_calls', models.BigIntegerField(default=0)),
                ('input_tokens', models.BigIntegerField(default=0)),
                ('cache_read_tokens', models.BigIntegerField(default=0)),
                ('cache_write_tokens', models.BigIntegerField(default=0)),
                ('output_tokens', models.BigIntegerField(default=0)),
                ('tool_calls', models.BigIntegerField(default=0)),
                ('tool_failures', models.BigIntegerField(default=0)),
                ('unpriced_calls', models.BigIntegerField(default=0)),
                ('estimated_calls', models.BigIntegerField(default=0)),
                ('unenforced_calls', models.BigIntegerField(default=0)),
                ('cost_nanos', models.BigIntegerField(default=0)),
                ('cache_saved_nanos', models.BigIntegerField(default=0)),
                ('definition_nanos', models.BigIntegerField(default=0)),
                ('span_id', models.CharField(max_length=16)),
                ('parent_id', models.CharField(blank=True, max_length=16)),
                ('kind', models.TextField(choices=[('agent', 'Agent'), ('model', 'Model'), ('tool', 'Tool'), ('other', 'Other')])),
                ('name', models.TextField()),
                ('status', models.TextField(choices=[('running', 'Running'), ('ok', 'Ok'), ('error', 'Error'), ('cancelled', 'Cancelled'), ('stopped', 'Stopped'), ('abandoned', 'Abandoned')])),
                ('started_us', models.BigIntegerField()),
                ('ended_us', models.BigIntegerField()),
                ('billed_us', models.BigIntegerField()),
                ('source', models.TextField()),
                ('model', models.TextField(blank=True)),
                ('call_json', models.TextField(blank=True)),
                ('error_type', models.TextField(blank=True)),
                ('error_message', models.TextField(blank=True)),
                ('content_key', models.BigIntegerField()),
                ('id_key', models.BigIntegerField()),
                ('usage_key', models.BigIntegerField()),
                ('agent', models.TextField()),
                ('agent_origin', models.SmallIntegerField(choices=[(0, 'None'), (1, 'Inherited'), (2, 'Own')])),
                ('user', models.TextField(blank=True)),
                ('user_origin', models.SmallIntegerField(choices=[(0, 'None'), (1, 'Inherited'), (2, 'Own')])),
                ('usage_below', models.SmallIntegerField()),
                ('repeats', models.TextField(blank=True, choices=[('children', 'Children'), ('copy', 'Copy')])),
                ('better_call_json', models.TextField(blank=True)),
                ('price_source', models.TextField(blank=True)),
                ('priced_as', models.TextField(blank=True)),
                ('project', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, to='accounts.project')),
                ('run', models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.DO_NOTHING, related_name='steps', to='runs.run')),
            ],
        ),
        migrations.CreateModel(
            name='Agent',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=200)),
                ('suspended', models.BooleanField(db_default=False)),
                ('stop_loops', models.BooleanField(db_default=False)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='agents', to='accounts.project')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('project', 'name'), name='one_agent')],
            },
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('started_us'), name='run_by_time'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('agent'), models.F('started_us'), name='run_by_agent'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('cost_nanos'), models.F('id'), name='run_by_cost'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), django.db.models.expressions.CombinedExpression(models.F('input_tokens'), '+', models.F('output_tokens')), models.F('id'), name='run_by_tokens'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('duration_us'), name='run_by_duration'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('user'), models.F('started_us'), name='run_by_user'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('conversation'), condition=models.Q(('conversation', ''), _negated=True), name='run_by_conversation'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('project'), models.F('started_us'), condition=models.Q(django.db.models.expressions.RawSQL("(status <> 'ok' OR overrun OR looping OR unpriced_calls > 0 OR estimated_calls > 0)", [], models.BooleanField())), name='run_unusual'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(models.F('expires_us'), condition=models.Q(('expires_us__gt', 0)), name='run_by_expiry'),
        ),
        migrations.AddConstraint(
            model_name='run',
            constraint=models.UniqueConstraint(fields=('trace_id', 'project'), name='one_run_per_trace'),
        ),
        migrations.AddIndex(
            model_name='content',
            index=models.Index(models.F('run'), models.F('key'), name='content_by_run'),
        ),
        migrations.AddIndex(
            model_name='content',
            index=models.Index(models.F('project'), models.F('ended_us'), models.F('size'), name='content_by_age'),
        ),
        migrations.AddIndex(
            model_name='step',
            index=models.Index(models.F('run'), models.F('parent_id'), name='step_by_parent'),
        ),
        migrations.AddIndex(
            model_name='step',
            index=models.Index(models.F('project'), models.F('billed_us'), name='step_by_time'),
        ),
        migrations.AddIndex(
            model_name='step',
            index=models.Index(models.F('id_key'), models.F('ended_us'), condition=models.Q(('id_key__gt', 0)), name='step_by_response'),
        ),
        migrations.AddIndex(
            model_name='step',
            index=models.Index(models.F('usage_key'), models.F('ended_us'), condition=models.Q(('usage_key__gt', 0)), name='step_by_usage'),
        ),
        migrations.AddIndex(
            model_name='step',
            index=models.Index(models.F('project'), models.F('name'), models.F('billed_us'), condition=models.Q(('tool_failures', 1)), name='step_failures'),
        ),
        migrations.AddIndex(
            model_name='step',
            index=models.Index(models.F('project'), models.F('billed_us'), condition=models.Q(('error_message__gt', '')), name='step_with_message'),
        ),
        migrations.AddConstraint(
            model_name='step',
            constraint=models.UniqueConstraint(fields=('run', 'span_id'), name='one_step_per_span'),
        ),
    ]
